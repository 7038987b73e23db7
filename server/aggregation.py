"""Check the devices' replies, and fold the good ones into one update."""

import math
from collections.abc import Callable

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.core.codecs.dither import chunks, upload_seed
from joulefl.core.deltas import unpack_buffers
from joulefl.core.errors import PayloadError
from joulefl.core.messages import DecodedReply, TrainReply, to_vector
from joulefl.core.records import SKETCH_NUMBERS, Decision, Floats, Survey, Vector
from joulefl.server.guard import BUFFERS, CHANGE, GRADIENT, LOSS, Guard
from joulefl.server.optimizer import Update, norm
from joulefl.server.replies import Replies
from joulefl.server.round import Uploads

_HARMLESS_SHARE = 0.1
_FAILED = {
    "non-finite": "sent a gradient that is not finite. Check its data for NaN",
    "malformed": "sent a reply that cannot be read",
}


def aggregate(
    problem: Problem,
    plan: Decision,
    replies: Replies[TrainReply],
    buffers: Vector,
    guard: Guard,
    loss_weights: Floats,
    on_gradient: Callable[[int, Vector], None] | None = None,
) -> tuple[Uploads, Update | None]:
    """Return what became of the uploads, and their update if there is any. `buffers` are those sent down.

    They are combined in the fleet's order, whatever the order of arrival, with one gradient held at a time.
    `loss_weights`, over the fleet, restore the class weights that cancel within one device's batch.
    """
    chosen, failures = plan.devices.tolist(), dict(replies.failures)
    changes = _buffer_changes(replies, buffers, failures)
    sizes = {
        d: {LOSS: abs(replies.good[d].loss_rms), BUFFERS: _size(own, buffers)} for d, own in changes.items()
    }
    guard.begin(sizes)
    optimizer, scales = problem.scenario.optimizer, {}
    shares, total = _shares(plan, optimizer.combine), _Sums(problem.codec.weights, len(buffers))
    sent = CHANGE if optimizer.sends_change(plan.most_steps) else GRADIENT
    steps = np.asarray(plan.steps, float)
    columns = plan.devices, plan.bits, steps, plan.samples, shares, shares * loss_weights[plan.devices]
    for device, bits, own_steps, samples, share, weight in zip(*(c.tolist() for c in columns), strict=True):
        if device in failures:
            continue
        try:
            own = _decoded(problem, replies.good[device], device, bits)
        except PayloadError:
            failures[device] = "malformed"
            continue
        if not math.isfinite(size := norm(own)):
            failures[device] = "non-finite"
            continue
        # A change grows with the local steps: as their root if they wander, and in step if they agree.
        sizes[device][sent] = size / own_steps**0.75 if sent == CHANGE else size
        faulty, cuts = guard.judge(device, sizes[device], samples)
        if cuts[sent] < 1 or faulty:
            scales[device], own = cuts[sent], own * np.float32(cuts[sent])
        if on_gradient:
            on_gradient(device, own)
        total.add_gradient(weight, own)
        if not faulty:
            total.add_rest(share, share * cuts[sent] * sizes[device][LOSS], cuts[BUFFERS], changes[device])
    _report(guard, failures, replies.reasons)
    uploads = _uploads(chosen, replies, failures, scales)
    if not (share := float(shares[uploads.delivered].sum())):
        return uploads, None
    if optimizer.combine != "sum":
        total.gradient /= share
    samples = int(plan.batch[uploads.delivered].sum())
    mean_steps = float(np.average(steps, weights=shares * uploads.delivered))
    return uploads, Update(total.gradient, total.moved(buffers), samples, mean_steps, total.loss / share)


def _decoded(problem: Problem, reply: TrainReply, device: int, bits: float) -> Vector:
    if isinstance(reply, DecodedReply):
        return reply.estimate
    seed = upload_seed(problem.scenario.run.seed, device, reply.round)
    return problem.codec.decode(reply.gradient, bits, seed)


class _Sums:
    """The weighted sums of the replies' gradients, losses and changes of the buffers."""

    def __init__(self, weights: int, buffers: int) -> None:
        self.gradient, self.loss = np.zeros(weights, np.float32), 0.0
        self._change, self._share = np.zeros(buffers), 0.0

    def add_gradient(self, weight: float, gradient: Vector) -> None:
        for chunk in chunks(len(gradient)):  # The product of the whole would be as large as the model.
            self.gradient[chunk] += weight * gradient[chunk]

    def add_rest(self, share: float, loss: float, cut: float, change: Vector) -> None:
        self.loss += loss
        if len(change):
            self._change += share * cut * change
            self._share += share

    def moved(self, buffers: Vector) -> Vector:
        return np.where(self._change, buffers + self._change / (self._share or 1), buffers).astype(np.float32)


def _shares(plan: Decision, combine: str) -> Floats:
    weights = plan.weight if combine == "mean" else np.ones(len(plan.devices))
    return weights / weights.sum() if len(weights) and combine != "sum" else weights


def _report(guard: Guard, failures: dict[int, str], reasons: dict[int, str]) -> None:
    """Tell the guard of the failures that are a device's own, and not its link's."""
    for device, failure in failures.items():
        if failure in _FAILED or failure == "error":
            guard.failed(device, _FAILED.get(failure) or f"failed: {reasons.get(device, '')!r:.300}")


def _uploads(
    chosen: list[int], replies: Replies[TrainReply], failures: dict[int, str], scales: dict[int, float]
) -> Uploads:
    delivered = np.array([device not in failures for device in chosen], dtype=bool)
    losses = np.array([np.nan if device in failures else replies.good[device].loss_rms for device in chosen])
    trusted = {
        slot: replies.good[d] for slot, d in enumerate(chosen) if d not in failures and d not in scales
    }
    return Uploads(delivered, losses, replies.good, failures, scales, _surveys(trusted))


def _size(change: Vector, buffers: Vector) -> float:
    """A change that is small beside the buffers themselves is no fault, however much smaller the last was."""
    return max(norm(change), _HARMLESS_SHARE * norm(buffers[change != 0])) if len(change) else 0.0


def _surveys(replies: dict[int, TrainReply]) -> dict[int, Survey]:
    """A survey that makes no sense is passed over: the gradient beside it may still be good."""
    sketches = {
        slot: to_vector(reply.sketches, 2 * SKETCH_NUMBERS)
        for slot, reply in replies.items()
        if len(reply.sketches) == 8 * SKETCH_NUMBERS
    }
    return {
        slot: Survey(own.reshape(2, -1), replies[slot].coding_error)
        for slot, own in sketches.items()
        if np.isfinite(own).all()
    }


def _buffer_changes(
    replies: Replies[TrainReply], buffers: Vector, failures: dict[int, str]
) -> dict[int, Vector]:
    """Return how each device changed the buffers. Add to `failures` what shows before any decoding."""
    changes, unchanged = {}, np.zeros_like(buffers)
    for device, reply in sorted(replies.good.items()):
        if device in failures:
            continue
        try:
            own = unpack_buffers(reply.buffers, buffers)
        except PayloadError:
            failures[device] = "malformed"
            continue
        change, size = unchanged, 0.0
        if own is not buffers:
            with np.errstate(all="ignore"):
                size = norm(change := np.where(own == buffers, 0, own - buffers))
        if reply.status != "ok" or not math.isfinite(size + reply.loss_rms):
            failures[device] = "malformed" if reply.status == "stale" else "non-finite"
            continue
        changes[device] = change
    return changes
