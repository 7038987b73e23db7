"""What a device does between receiving the model and replying: one gradient, or a few steps."""

import math

import numpy as np

from joulefl.core.records import Vector
from joulefl.core.settings.optimizer import Optimizer
from joulefl.core.settings.task import TaskSettings
from joulefl.core.shaping import Shaping, dot, rms, trusted_rate
from joulefl.tasks.base import Cohort, Session

_LOCAL_MOMENTUM = 0.5
#: A round's local steps together go this many times as far as a step of the server would.
_LOCAL_REACH = 2.0
#: Beyond this many steps, what they promise adds up as a root too.
_MOST_SHARED = 6
#: The size of Adam's direction on noisy gradients, which a local step is given too.
_USUAL_SIZE = 0.5


def local_muon(
    session: Session,
    first: Vector,
    batch: int,
    steps: int,
    shaping: Shaping,
    settings: Optimizer,
    version: int,
) -> Vector:
    """Return minus the change of orthogonalised steps from the gradient `first` on, which is overwritten.

    Steps that share no direction add up as a root, so the learning rate is divided by √steps. Each promises
    about the same fall of the loss, and they share one bound on that.
    """
    momentum, total, rate = shaping.precondition(first.copy()), np.zeros_like(first), 0.0
    for step in range(steps):
        if step:
            momentum *= _LOCAL_MOMENTUM
            momentum += shaping.precondition(session.gradient(batch))
            np.copyto(first, momentum)
        direction = shaping.orthogonalise(first if step else momentum.copy())
        for tensor in shaping.tensors:
            if size := rms(direction[tensor.place]):
                direction[tensor.place] /= np.float64(size / _USUAL_SIZE / tensor.scale)
        if not step:
            most_rate = _LOCAL_REACH * settings.rate / math.sqrt(steps)
            rate = trusted_rate(
                most_rate, min(steps, math.sqrt(_MOST_SHARED * steps)) * dot(first, direction), session.loss
            )
        direction *= rate * settings.schedule(version, version * steps + step)
        total += direction
        if step < steps - 1:
            direction = np.negative(direction, out=first)  # In place, since a model may be large.
            session.move(direction)
    return total


def local_sgd(
    session: Session | Cohort,
    first: Vector,
    batch: int,
    steps: int,
    settings: TaskSettings,
    correction: Vector | None,
) -> Vector:
    """Return the mean of the steps' directions d, which after one step is the gradient `first`.

        d ← momentum·d + g + μ·(w − w₀) + correction        w ← w − learning rate · d

    That is torch's SGD, with FedProx's pull toward the weights w₀ that came, and SCAFFOLD's correction.
    """
    if correction is not None:
        first += correction
    if steps == 1:
        return first
    rate, direction, total = np.float32(settings.local_learning_rate), first, first.copy()
    scratch = np.empty_like(first)
    for _ in range(steps - 1):
        session.move(np.multiply(direction, -rate, out=scratch))
        gradient = session.gradient(batch)
        if correction is not None:
            gradient += correction
        if settings.proximal_mu:
            gradient -= np.multiply(total, np.float32(settings.proximal_mu) * rate, out=scratch)
        if settings.local_momentum:
            direction *= np.float32(settings.local_momentum)
            direction += gradient
        else:
            direction = gradient
        total += direction
    total /= np.float32(steps)
    return total
