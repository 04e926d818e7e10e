"""A network's layers in order, for layer-wise learning rate decay and for freezing."""

from collections.abc import Iterator

from torch import nn

_STACKS = (nn.Sequential, nn.ModuleList)


def layers_of(network: nn.Module) -> list[list[nn.Parameter]]:
    """Return the network's parameters by layer, in the order in which they were declared.

    A layer is an entry of a `Sequential` or a `ModuleList`, such as a residual or a transformer
    block. What comes before the first is one layer too, and a lone norm joins the layer before it.
    """
    layers: list[list[nn.Parameter]] = [[]]
    seen: set[nn.Parameter] = set()
    stacked = any(isinstance(module, _STACKS) for module in network.modules())
    for parameters, is_entry in _parts(network, not stacked):
        new = [parameter for parameter in parameters if parameter not in seen]
        seen.update(new)
        if is_entry and any(parameter.ndim > 1 for parameter in new):
            layers.append([])
        layers[-1] += new
    return [layer for layer in layers if layer]


def describe_trained(network: nn.Module) -> str:
    """Return, in words, how much of a partly frozen network is trained."""
    layers = layers_of(network)
    count = sum(any(weight.requires_grad for weight in layer) for layer in layers)
    trained = sum(weight.numel() for weight in network.parameters() if weight.requires_grad)
    share = trained / max(1, sum(weight.numel() for weight in network.parameters()))
    return f"the last {count} of {len(layers)} are trained, with {share:.0%} of the weights"


def _parts(module: nn.Module, is_stack: bool = False) -> Iterator[tuple[list[nn.Parameter], bool]]:
    yield list(module.parameters(recurse=False)), False
    for child in module.children():
        # A stage is an entry that holds its own stack of like blocks.
        if (is_stack or isinstance(module, _STACKS)) and not _is_stage(child):
            yield list(child.parameters()), True
        else:
            yield from _parts(child)


def _is_stage(module: nn.Module) -> bool:
    return isinstance(module, _STACKS) or isinstance(getattr(module, "blocks", None), _STACKS)
