"""Every member of the blend, in the order of their parts."""

from aclmpi.methods.partial.linear import LinearMember
from aclmpi.methods.partial.member import BlendMember
from aclmpi.methods.partial.networks import NetworksMember

# A member's job is named after its method and its key. Checkpoints store that name.
MEMBERS: dict[str, BlendMember] = {
    "members": NetworksMember(),
    "linear": LinearMember(),
}
# The member whose training loss is shown as the method's.
CURVE_MEMBER = "members"


def job_name(method: str, member: str) -> str:
    """Return the name of the job that trains one member of a method's blend."""
    return f"{method}-{member}"
