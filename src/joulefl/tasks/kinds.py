"""What a module says that each of its weights is."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_KINDS: dict[str, tuple[type, ...]] = {
    "linear": (nn.Linear, nn.Bilinear),
    "convolution": (nn.modules.conv._ConvNd,),
    "recurrent": (nn.RNNBase, nn.RNNCellBase),
    "attention": (nn.MultiheadAttention,),
    "embedding": (nn.Embedding, nn.EmbeddingBag),
    "norm": _NORMS,
}


def kind_of(layer: nn.Module, name: str) -> str | None:
    """Return the kind of a layer's weight, or None if torch does not define that layer.

    >>> kind_of(nn.GRU(1, 1), "weight_hh_l0"), kind_of(nn.LayerNorm(1), "bias"), kind_of(nn.PReLU(), "weight")
    ('recurrent', 'bias', None)
    """
    kind = next((kind for kind, classes in _KINDS.items() if isinstance(layer, classes)), None)
    words = name.split("_")
    return kind and ("bias" if "bias" in words else kind if "weight" in words else None)


@contextmanager
def flattened_maps(module: nn.Module) -> Iterator[dict[str, tuple[int, int]]]:
    """Watch a forward pass for linear layers that take flattened feature maps. Yield their height and width.

    >>> model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(24, 1))
    >>> with flattened_maps(model) as maps:
    ...     output = model(torch.randn(2, 1, 5, 6))
    >>> maps
    {'2.weight': (3, 4)}
    """
    maps: dict[str, tuple[int, int]] = {}
    latest: list[Tensor] = []

    def watch(name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        trains = isinstance(layer, nn.Linear) and layer.weight.requires_grad
        if trains and latest and inputs and torch.equal(inputs[0].float(), latest[0].flatten(1).float()):
            maps[f"{name}.weight"] = (latest[0].shape[2], latest[0].shape[3])
        if isinstance(output, Tensor) and output.dim() == 4:
            latest[:] = [output]

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            with suppress(RuntimeError):  # A TorchScript module takes no hooks.
                hooks.enter_context(layer.register_forward_hook(partial(watch, name)))
        yield maps
