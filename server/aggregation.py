"""Check the devices' replies, and fold the good ones into one update."""

import math
from collections.abc import Callable

import numpy as np

from joulefl.allocator.base import Problem
from joulefl.core import rng
from joulefl.core.deltas import unpack_buffers
from joulefl.core.errors import PayloadError
from joulefl.core.messages import TrainReply, to_vector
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
    round_number: int,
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
    chosen, failures, scales = plan.devices.tolist(), dict(replies.failures), {}
    changes = _buffer_changes(replies, buffers, failures)
    sizes = {
        d: {LOSS: abs(replies.good[d].loss_rms), BUFFERS: _size(own, buffers)} for d, own in changes.items()
    }
    guard.begin(sizes)
    combine, gradient = problem.scenario.optimizer.combine, np.zeros(problem.codec.weights, np.float32)
    weights = plan.weight if combine == "mean" else np.ones(len(chosen))
    shares = weights / weights.sum() if chosen and combine != "sum" else weights
    moved, buffer_share, loss = np.zeros(len(buffers)), 0.0, 0.0
    sent = CHANGE if problem.scenario.optimizer.name == "muon" and plan.most_steps > 1 else GRADIENT
    all_steps, samples = np.asarray(plan.steps, float), dict(zip(chosen, plan.samples.tolist(), strict=True))
    for device, bits, steps, share in zip(
        chosen, plan.bits.tolist(), all_steps, shares.tolist(), strict=True
    ):
        if device in failures:
            continue
        reply, seed = replies.good[device], rng.key(problem.scenario.run.seed, "dither", device, round_number)
        try:
            own = problem.codec.decode(reply.gradient, bits, seed)
        except PayloadError:
            failures[device] = "malformed"
            continue
        if not math.isfinite(size := norm(own)):
            failures[device] = "non-finite"
            continue
        # A change grows with the local steps: as their root if they wander, and in step if they agree.
        sizes[device][sent] = size / steps**0.75 if sent == CHANGE else size
        faulty, cuts = guard.judge(device, sizes[device], samples[device])
        if cuts[sent] < 1 or faulty:
            scales[device], own = cuts[sent], own * np.float32(cuts[sent])
        gradient += float(share * loss_weights[device]) * own
        if not faulty:
            loss += share * cuts[sent] * sizes[device][LOSS]
            moved += share * cuts[BUFFERS] * changes[device]
            buffer_share += share
        if on_gradient:
            on_gradient(device, own)

    for device, failure in failures.items():
        if failure in _FAILED or failure == "error":
            guard.failed(device, _FAILED.get(failure) or f"failed: {replies.reasons.get(device, '')!r:.300}")
    delivered = np.array([device not in failures for device in chosen], dtype=bool)
    losses = np.array([np.nan if device in failures else replies.good[device].loss_rms for device in chosen])
    trusted = {
        slot: replies.good[d] for slot, d in enumerate(chosen) if d not in failures and d not in scales
    }
    uploads = Uploads(delivered, losses, replies.good, failures, scales, _surveys(trusted))
    if not (total := float(shares[delivered].sum())):
        return uploads, None
    if combine != "sum":
        gradient /= total
    buffers = np.where(moved, buffers + moved / (buffer_share or 1), buffers).astype(np.float32)
    steps = float(np.average(all_steps, weights=shares * delivered))
    return uploads, Update(gradient, buffers, int(plan.batch[delivered].sum()), steps, loss / total)


def _size(change: Vector, buffers: Vector) -> float:
    """A change that is small beside the buffers themselves is no fault, however much smaller the last was."""
    return max(norm(change), _HARMLESS_SHARE * norm(buffers[change != 0]))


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
    changes = {}
    for device, reply in sorted(replies.good.items()):
        if device in failures:
            continue
        try:
            own = unpack_buffers(reply.buffers, buffers)
        except PayloadError:
            failures[device] = "malformed"
            continue
        with np.errstate(all="ignore"):
            change = np.where(own == buffers, 0, own - buffers)
        if reply.status != "ok" or not math.isfinite(norm(change) + reply.loss_rms):
            failures[device] = "malformed" if reply.status == "stale" else "non-finite"
            continue
        changes[device] = change
    return changes
