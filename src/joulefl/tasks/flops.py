"""Count the arithmetic of products and convolutions, by torch's own formulas."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


class FlopCounter(TorchDispatchMode):
    """Counts as `FlopCounterMode` does. That one imports torch's compiler, which takes seconds.

    >>> import torch
    >>> with FlopCounter() as counter:
    ...     product = torch.ones(3, 4) @ torch.ones(4, 5)
    >>> counter.flops == 2 * 3 * 4 * 5
    True
    """

    flops = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if formula := flop_registry.get(func.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        return result
