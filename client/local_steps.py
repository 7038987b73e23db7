"""What a device does between receiving the model and replying: a few steps of SGD."""

import numpy as np

from joulefl.core.records import Vector
from joulefl.core.settings.task import TaskSettings
from joulefl.tasks.base import Session


def local_sgd(
    session: Session, settings: TaskSettings, batch: int, steps: int, correction: Vector | None
) -> Vector:
    """Return the mean of the steps' directions d, which after one step is the gradient g.

        d ← momentum·d + g + μ·(w − w₀) + correction        w ← w − learning rate · d

    That is torch's SGD, with FedProx's pull toward the weights w₀ that came, and SCAFFOLD's correction.
    """
    rate, total, direction = np.float32(settings.local_learning_rate), None, None
    for step in range(steps):
        gradient = session.gradient(batch)
        if correction is not None:
            gradient += correction
        if total is not None and settings.proximal_mu:
            gradient -= np.float32(settings.proximal_mu) * rate * total
        if direction is not None and settings.local_momentum:
            gradient += np.float32(settings.local_momentum) * direction
        direction, total = gradient, gradient if total is None else total + gradient
        if step < steps - 1:
            session.move(-rate * direction)
    assert total is not None
    return total / np.float32(steps)
