"""A copy of a network that needs no solver."""

import copy

from torch import nn

from torchksos.layers.conditional import ConditionalShapeConstrainedFunction
from torchksos.layers.function import ShapeConstrainedFunction


def export_model(model: nn.Module) -> nn.Module:
    """A deep copy of a network with each learnable function replaced by its `to_module()`.

    The copy works under `torch.func.vmap`, `torch.compile(fullgraph=True)`, `torch.export` and
    ONNX. A function that the network uses in several places stays one module.

    Example:
        >>> import torchksos as ks
        >>> link = ks.ShapeConstrainedFunction([ks.Increasing()], ks.Box(-3, 3))
        >>> exported = export_model(nn.Sequential(nn.Linear(2, 1), link))
        >>> [name for name, _ in exported.named_parameters()]
        ['0.weight', '0.bias']
    """
    # deepcopy takes what its memo holds for an object in place of a copy.
    replacements: dict[int, nn.Module] = {}

    def visit(module: nn.Module) -> None:
        if isinstance(module, ShapeConstrainedFunction | ConditionalShapeConstrainedFunction):
            replacements[id(module)] = module.to_module().train(module.training)
            return
        for child in module.children():
            visit(child)

    visit(model)
    return copy.deepcopy(model, replacements)
