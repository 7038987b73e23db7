"""The journal paper's least-mean-squares task."""

from typing import Annotated

from pydantic import Field

from joulefl.core.settings.base import Section


class Lms(Section):
    """Federated LMS: each device sees y = x·w + v, and together they estimate w."""

    weights: Annotated[int, Field(ge=1, le=10_000_000)] = 20
    """The length of the unknown vector."""
    optimum_norm: Annotated[float, Field(gt=0, le=1e6)] = 1.0
    """Its Euclidean norm. The model starts at zero, so 1 starts the deviation at 0 dB."""
    input_variance: Annotated[float, Field(ge=1e-12, le=1e6)] = 1.0
    """The variance of each entry of x."""
    noise_variance_max: Annotated[float, Field(ge=0, le=1e6)] = 2e-3
    """Each device's variance of v is drawn once, uniformly between 0 and this."""
