"""What a module says that each of its weights is, for `Layout.kinds`."""

from torch import nn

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
