"""Making any ordinary module fit for training here, without changing what it stands for."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from aclmpi.errors import InputError
from aclmpi.memory import exhaustion_explained
from aclmpi.models.networks import Shape
from aclmpi.plugins import brief

# Operations that keep the range of their input.
RESHAPING = ("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Clone", "ToCopy", "Alias")
# Those after which not every number can come out.
BOUNDED = ("Softmax", "LogSoftmax", "Sigmoid", "Tanh", "Relu", "Softplus", "Exp", "Hardtanh", "Abs")


@dataclass(frozen=True, kw_only=True)
class OutputRule:
    """What becomes of a model that ends in a bounded function, such as a softmax.

    If it is to give logits, that function is undone. Otherwise the model is refused.
    """

    task_name: str  # for the refusal's message
    gives_logits: bool


LOGITS = OutputRule(task_name="classes", gives_logits=True)


def _log(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    return output.float().clamp(min=1e-30).log()


def _logit(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    return output.float().logit(1e-7)


def _atanh(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    return output.float().clamp(-1 + 1e-7, 1 - 1e-7).atanh()


UNDOING: dict[str, Callable[..., Tensor]] = {"Softmax": _log, "Sigmoid": _logit, "Tanh": _atanh}


def _stay() -> None:
    """On a GPU, `flatten_parameters` would move weights out of the buffer that is trained."""


def keep_in_place(model: nn.Module) -> nn.Module:
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _stay
    return model


def adapted(
    model: nn.Module, name: str, shape: Shape, width: int, rule: OutputRule | None
) -> nn.Module:
    """In training mode, and giving logits. One that would fail at its first step is refused now.

    `rule` is None for a stored model that was trained on its outputs as they came.
    """
    still = _frozen_layers(model)
    output = _output(model.float().eval(), torch.zeros(2, *shape), name)
    if not isinstance(output, Tensor) or output.shape != (2, width):
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(
            f"Model {name} returns {found} for 2 examples. It must return logits, (2, {width})."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"Model {name} has nothing to train. Leave some parameters unfrozen.")
    # Positive, so that token numbers and the like stay in range.
    inputs = torch.arange(4 * math.prod(shape)).sin().abs().view(4, *shape)
    ending = _ending(output, lambda: _output(model, inputs, name))
    if rule and rule.gives_logits and ending in UNDOING:
        model.register_forward_hook(UNDOING[ending])
    elif rule and not rule.gives_logits and ending in BOUNDED:
        raise InputError(
            f"Model {name} ends in {ending}, and for {rule.task_name} it must give any number, "
            "since the targets are standardised. Remove that last step."
        )
    model.train()
    for layer in still:
        layer.eval()
    return model


def _output(model: nn.Module, x: Tensor, name: str) -> Any:
    try:
        with exhaustion_explained(), torch.enable_grad():
            return model(x)
    except Exception as error:
        raise InputError(
            f"Model {name} cannot take inputs of shape {('n', *x.shape[1:])} ({brief(error)}). "
            "Change the model, or the size of the inputs."
        ) from None


def _ending(output: Tensor, more: Callable[[], Tensor]) -> str:
    """The last operation that changes values. Whatever gives a distribution is a softmax."""

    def sums_to_one(rows: Tensor) -> bool:
        return bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 1e-4).all())

    if sums_to_one(output) and sums_to_one(more()):
        return "Softmax"
    node = output.grad_fn
    while node and (name := node.name().partition("Backward")[0]) in RESHAPING:
        node = node.next_functions[0][0]
    return name if node else ""


def _frozen_layers(model: nn.Module) -> list[nn.Module]:
    """Those with running statistics that the user froze, or alone put in evaluation mode."""
    found = []
    for module in model.modules():
        own = [parameter.requires_grad for parameter in module.parameters()]
        resting = model.training and not module.training
        if own and not any(own):
            found += [m for m in module.modules() if isinstance(m, _NormBase)] + [module] * resting
        elif resting and isinstance(module, _NormBase):
            found.append(module)
    return found
