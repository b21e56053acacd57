"""The parts of any model that methods refer to: its representation, and its head."""

from torch import Tensor, nn

from aclmpi.errors import InputError, suggest


def representation(model: nn.Module, x: Tensor, layer: str | None = None) -> Tensor:
    """(examples, width): the output of the named layer, or else the last linear layer's input."""
    seen: list[Tensor] = []
    modules = dict(model.named_modules())
    if layer is None:
        linear = [module for module in modules.values() if isinstance(module, nn.Linear)]
        hooks = [m.register_forward_pre_hook(lambda _, args: seen.append(args[0])) for m in linear]
    elif layer in modules:
        # A copy, since the next layer may work in place.
        hooks = [
            modules[layer].register_forward_hook(
                lambda _, __, out: seen.append(out.clone()) if isinstance(out, Tensor) else None
            )
        ]
    else:
        raise InputError(
            f"The model has no layer '{layer}'. {suggest(layer, filter(None, modules))}"
        )
    try:
        model(x)
    finally:
        for hook in hooks:
            hook.remove()
    if not seen:
        lacks = f"gets no tensor from layer '{layer}'" if layer else "uses no nn.Linear"
        raise InputError(
            f"The model {lacks}, so it has no representation. Name one in the key 'layer' of "
            f"its entry. {suggest('', filter(None, modules))}"
        )
    return seen[-1].reshape(len(x), -1)


def head_places(model: nn.Module) -> list[int]:
    """Among the trainable parameters, the places of the last layer's."""
    layers = [name.rpartition(".")[0] for name, p in model.named_parameters() if p.requires_grad]
    head = [place for place, layer in enumerate(layers) if layer == layers[-1]]
    if len(head) == len(layers):
        raise InputError("fedrep needs a body below the model's last layer. Add a hidden layer.")
    return head
