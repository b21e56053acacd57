"""Reading a model's representation of its inputs from one of its inner layers."""

from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from aclmpi.errors import InputError, suggest


def representation(model: nn.Module, x: Tensor, layer: str | None = None) -> Tensor:
    """Return the output of the named layer, or else the input of the last linear layer called.

    The result has the shape (examples, width).
    """
    modules = dict(model.named_modules())
    names = [name for name in modules if name]
    seen: list[Tensor] = []
    if layer is None:
        linear_layers = [module for module in modules.values() if isinstance(module, nn.Linear)]
        hooks = [_record_input(module, seen) for module in linear_layers]
    elif layer in modules:
        hooks = [_record_output(modules[layer], seen)]
    else:
        raise InputError(f"The model has no layer '{layer}'. {suggest(layer, names)}")

    try:
        model(x)
    finally:
        for hook in hooks:
            hook.remove()

    if not seen:
        fault = f"gets no tensor from layer '{layer}'" if layer else "uses no nn.Linear"
        raise InputError(
            f"The model {fault}, so it has no representation. Name one in the key 'layer' of "
            f"its entry. {suggest('', names)}"
        )
    return seen[-1].reshape(len(x), -1)


def _record_input(module: nn.Module, seen: list[Tensor]) -> RemovableHandle:
    """Append a module's first argument to `seen` at each call, until the hook is removed."""

    def record(_module: nn.Module, arguments: tuple[Any, ...]) -> None:
        seen.append(arguments[0])

    return module.register_forward_pre_hook(record)


def _record_output(module: nn.Module, seen: list[Tensor]) -> RemovableHandle:
    """Append a module's output to `seen` at each call, until the hook is removed."""

    def record(_module: nn.Module, _arguments: Any, output: Any) -> None:
        if isinstance(output, Tensor):
            seen.append(output.clone())  # since the next layer may work in place

    return module.register_forward_hook(record)
