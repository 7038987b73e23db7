"""The shapes and types of a model's inputs, without their values, so that it can be exported without data."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from joulefl.tasks.batches import Collate, Part

_TYPES = {str(t): t for t in vars(torch).values() if isinstance(t, torch.dtype)}
_MOST_NUMBERS = 10**8


def example_inputs(samples: Part, collate: Collate) -> list[Any]:
    """Return the inputs of a few small batches, of unlike sizes and samples. The first has three."""
    batches = np.split(np.arange(9) % len(samples), [3, 4, 6, 7, 8])
    return [samples[rows].fetch(collate)[0] for rows in batches]


def describe_inputs(batches: list[Any]) -> str:
    """Return JSON, or "" for inputs that are more than tensors in tuples, lists and dicts.

    >>> describe_inputs([{"x": torch.ones(3, 8)}])
    '[{"dict": {"x": {"torch.float32": [3, 8]}}}]'
    """

    def form(nest: Any) -> Any:
        if isinstance(nest, Tensor):
            return {str(nest.dtype): nest.shape}
        if isinstance(nest, Mapping):
            return {"dict": {key: form(child) for key, child in nest.items()}}
        if type(nest) not in (list, tuple):
            raise TypeError
        return [form(child) for child in nest]

    try:
        return json.dumps(form(batches))
    except TypeError:
        return ""


def made_up_inputs(text: str) -> list[Any]:
    """Return batches of the form that `describe_inputs` gave. Raise `ValueError` for any other text."""
    generator = torch.Generator().manual_seed(0)

    def made_up(form: Any) -> Any:
        if isinstance(form, list):
            return [made_up(child) for child in form]
        ((kind, content),) = form.items()
        if kind == "dict":
            return {key: made_up(child) for key, child in content.items()}
        if math.prod(map(int, content)) > _MOST_NUMBERS:
            raise ValueError("an input is too large")
        # Of whole numbers, 1 is the likeliest to be valid: as a token, a length or a mask.
        values = torch.rand(content, generator=generator)
        return (values if _TYPES[kind].is_floating_point else torch.ones(content)).to(_TYPES[kind])

    try:
        return list(made_up(json.loads(text)))
    except (AttributeError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"it does not describe inputs: {error!r}") from None
