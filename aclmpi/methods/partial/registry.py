"""Every member of the blend, in the order of their parts."""

from aclmpi.methods.partial.dropping import Hurdle
from aclmpi.methods.partial.linear import LinearMember
from aclmpi.methods.partial.member import BlendMember
from aclmpi.methods.partial.networks import NetworksMember
from aclmpi.methods.partial.trees.member import TREES, TREES_WITH_CURVES

# A member's job is named after its method and its key. Checkpoints store that name.
MEMBERS: dict[str, BlendMember] = {
    "members": NetworksMember(),
    "linear": LinearMember(),
    "trees": TREES,
    "curves": TREES_WITH_CURVES,
}
# The members that may be dropped after their trial, in the order in which they are judged.
# The costliest comes first, and has to add most.
HURDLES = {
    "members": Hurdle(per_row=0.002, in_all=1.0),
    "trees": Hurdle(per_row=0.002, in_all=-2.0),
    "curves": Hurdle(per_row=0.0005, in_all=-2.0),
}
# The member whose training loss is shown as the method's.
CURVE_MEMBER = "members"


def job_name(method: str, member: str) -> str:
    """Return the name of the job that trains one member of a method's blend."""
    return f"{method}-{member}"
