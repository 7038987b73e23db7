"""The journal paper's least-mean-squares task."""

from joulefl.core.settings.base import Count, Section


class Lms(Section):
    """Federated LMS."""

    weights: Count = 20
    """The length of the unknown vector."""
