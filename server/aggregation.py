"""Check the devices' replies, and fold the good ones into one gradient."""

import logging
from collections.abc import Iterable

import numpy as np
from flwr.app import Message

from joulefl.allocator.base import Problem
from joulefl.core import rng
from joulefl.core.errors import PayloadError
from joulefl.core.messages import TrainReply, to_vector
from joulefl.core.records import Decision, Vector
from joulefl.server.round import Uploads

log = logging.getLogger(__name__)


def read_replies(
    messages: Iterable[tuple[int, Message]], round_number: int
) -> tuple[dict[int, TrainReply], dict[int, str]]:
    """Split (device, message) pairs into well-formed replies to this round, and failures."""
    replies, failures = {}, {}
    for device, message in messages:
        if message.has_error():
            failures[device] = "error"
            log.warning("Round %d: a device failed: %.300r", round_number, message.error.reason)
            continue
        try:
            reply = TrainReply.read(message.content)
        except PayloadError:
            failures[device] = "malformed"
        else:
            if reply.round == round_number:
                replies[device] = reply
    return replies, failures


def aggregate(
    problem: Problem,
    round_number: int,
    decision: Decision,
    replies: dict[int, TrainReply],
    failures: dict[int, str],
) -> tuple[Uploads, Vector | None, Vector]:
    """Return what became of the uploads, their mean gradient if there is any, and their mean buffers.

    They are combined in the fleet's order, whatever the order of arrival. `failures` are those known already.
    """
    chosen = decision.devices.tolist()
    failures = {device: failures[device] for device in chosen if device in failures}
    payload_bits = np.array(problem.payload_bits(decision.bits), dtype=float) + np.zeros(len(chosen))
    gradient, buffers = np.zeros(problem.codec.weights, dtype=np.float32), np.zeros(problem.buffers)
    summed, total = problem.scenario.optimizer.combine == "sum", 0.0
    weights = np.ones(len(chosen)) if problem.scenario.optimizer.combine == "equal" else decision.weight
    shares = weights / weights.sum() if chosen else weights
    for slot, (device, share) in enumerate(zip(chosen, shares.tolist(), strict=True)):
        if (reply := replies.get(device)) is None:
            failures.setdefault(device, "timeout")
            continue
        payload_bits[slot] = 8 * (len(reply.gradient) + len(reply.buffers))
        if device in failures:
            continue
        seed = rng.key(problem.scenario.run.seed, "dither", device, round_number)
        decoded = _decode(problem, reply, float(decision.bits[slot]), seed)
        if isinstance(decoded, str):
            failures[device] = decoded
            continue
        gradient += decoded[0] if summed else share * decoded[0]
        buffers += share * decoded[1].astype(float)
        total += share
    delivered = np.array([device not in failures for device in chosen], dtype=bool)
    if total and not summed:
        gradient /= total
    mean_buffers = (buffers / (total or 1)).astype(np.float32)
    losses = np.array([np.nan if device in failures else replies[device].loss_rms for device in chosen])
    return (
        Uploads(delivered, payload_bits, losses, replies, failures),
        gradient if total else None,
        mean_buffers,
    )


def _decode(problem: Problem, reply: TrainReply, bits: float, seed: int) -> tuple[Vector, Vector] | str:
    """Return a reply's gradient and buffers, or the name of its failure."""
    if reply.status != "ok":
        return "non-finite" if reply.status == "non-finite" else "error"
    try:
        gradient = problem.codec.decode(reply.gradient, bits, seed)
        buffers = to_vector(reply.buffers, problem.buffers)
    except PayloadError:
        return "malformed"
    # The squared norm also catches finite values whose squares would overflow inside the optimizer.
    # einsum, unlike @, wakes no BLAS threads, which would then spin.
    with np.errstate(over="ignore", invalid="ignore"):
        squares = np.einsum("i,i", gradient, gradient) + np.einsum("i,i", buffers, buffers)
        finite = np.isfinite(squares + np.float32(reply.loss_rms))
    return (gradient, buffers) if finite else "non-finite"
