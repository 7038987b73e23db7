"""What a round's plan is worth, from what the run has measured of its task.

A step along the exact gradient counts as s *effective samples*, where s is the gradient's noise scale
(McCandlish et al., 2018). Devices with weights w, which each take H steps on batches of B, then give

    u = s / [((steps(H) · (1 + h·(Σw² − 1/N)) + s·Σ w²/(B·H)) · (1 + up) + floor) · (1 + down)]

where h is how far the N devices' gradients differ, `up` and `down` are what the codec loses each way, and
`floor` is the part of its noise that no larger batch makes up for.
A small round is worth its samples, and a large one much less.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from joulefl.core.records import Feedback, Floats, Ints, State

#: The noise scale and the devices' difference before any is measured. Surveys are few and noisy, so they
#: move these only half way, in logs.
_USUAL_NOISE, _USUAL_DIFFERENCE = 110.0, 1.0
#: The usual values count as a survey whose batches held this much signal. Tiny batches hold less.
_USUAL_SIGNAL = 0.08
#: What is measured is kept within this factor of the usual.
_WIDEST = 30.0
#: Late in a run the mean gradient is mostly the echo of earlier noisy steps, which surveys take for signal.
#: So both grow as √(1 + rounds / this), up to the second number: long runs end on larger, quieter rounds.
_GROWTH_ROUNDS, _MOST_GROWTH = 40, 10.0
#: The share of what was measured that outlasts the next measurement.
_MEMORY = 0.8
#: However many local steps a round has, it teaches at most this many rounds of one step.
_MOST_LOCAL_GAIN = 16.0
#: What is lost by orthogonalising each device's gradients before they are averaged, and not after.
_LOCAL_LOSS = 0.4
#: What each further local step loses where the devices differ as much as is usual.
_DRIFT_LOSS = 0.5
#: Devices take turns and momentum spans several rounds, which leaves this share of their difference. But a
#: round that rests on one device follows its data alone, and the difference counts this many times more.
_IN_TURN, _LONE_LOSS = 0.5, 3.5
#: The codec's squared error at 1 bit, over the squared norm: on a gradient, and on a change of the weights.
_USUAL_ERRORS = (0.1, 0.55)
#: Orthogonalising raises the codec's noise with the faint directions, so a gradient's floor is this many
#: times the error's root. A change is coded after that, and loses this many times the error.
_GRADIENT_FLOOR, _CHANGE_LOSS = 12.0, 0.4
#: The loss at 1 bit down for each round since a device's last turn, and the rounds that count. It grows
#: with the root of the local steps, which mend the errors of the device's copy, and so pass them on.
_DOWNLINK_LOSS, _MOST_STALE = 0.1, 30


@dataclass(frozen=True)
class Traits:
    """What the run has measured."""

    noise_scale: float
    """s: the batch at which the gradient's sampling noise is as large as the gradient."""
    difference: float
    """h: the variance of the devices' exact gradients, over the squared norm of their mean."""
    least_difference: float
    """The least h so far. h grows as the mean gradient vanishes, even where the devices are nearly alike."""
    growth: float
    """What the run's length has multiplied s and h by."""
    loss_spread: float
    """The variance of the logarithm of the devices' losses."""
    coding_errors: Floats
    """At 1 bit: on a gradient, and on a change of the weights."""

    def worth(
        self, weights: Floats, samples: Floats, steps: Any, bits: Floats, down_bits: Any, fleet: int
    ) -> Floats:
        """Return u. `weights`, `samples` and `bits` are [..., device]; the rest are [...]."""
        squares, local = weights * weights, steps > 1
        gain = (1 + (steps - 1) / _MOST_LOCAL_GAIN) / steps
        lone = squares.sum(axis=-1)
        noise_scale, difference = self.growth * self.noise_scale, self.growth * self.difference
        disagreement = difference * np.maximum(lone - 1 / fleet, 0) * (_IN_TURN + _LONE_LOSS * lone**3)
        noise = gain * (1 + disagreement) + noise_scale * (squares / samples).sum(axis=-1)
        shapes = weights * error_shape(bits)
        error = self.coding_errors[1 * local] * shapes.sum(axis=-1)
        # Local steps head for each device's own minimum, and are as long where little is left to learn
        # as where much is.
        unlike = self.difference * min(self.difference, self.least_difference)
        drift = _LOCAL_LOSS + (steps - 1) * (self.loss_spread**2 / 2 + _DRIFT_LOSS * unlike**3)
        floor = _GRADIENT_FLOOR * np.sqrt(self.coding_errors[0] * (weights * shapes).sum(axis=-1))
        noise = np.where(local, noise * (1 + drift + _CHANGE_LOSS * error), noise * (1 + error) + floor)
        stale = np.minimum(fleet / (weights > 0).sum(axis=-1), _MOST_STALE)
        down = _DOWNLINK_LOSS * np.sqrt(steps) * stale * error_shape(down_bits)
        return noise_scale / (noise * (1 + down))


def error_shape(bits: Any) -> Any:
    """Return the least squared error of normal values at `bits` each, over that at 1 bit."""
    return 3 / np.expm1(bits * np.log(4))


def start() -> State:
    differences = {"least_difference": _WIDEST, "loss_spread": 0.0}
    return differences | {
        "rounds": 0,
        "gradient_parts": np.zeros(3),
        "coding_errors": np.array(_USUAL_ERRORS),
    }


def traits(state: State) -> Traits:
    usual_parts = _USUAL_SIGNAL * np.array([1, _USUAL_DIFFERENCE, _USUAL_NOISE])
    signal, difference, noise = (state["gradient_parts"] + usual_parts).tolist()

    def half_way(part: float, usual: float) -> float:
        ratio = part / signal / usual if signal > 0 else _WIDEST if part > 0 else 1
        return usual * min(max(ratio, 1 / _WIDEST), _WIDEST) ** 0.5

    growth = min((1 + state["rounds"] / _GROWTH_ROUNDS) ** 0.5, _MOST_GROWTH)
    noise_scale, difference = half_way(noise, _USUAL_NOISE), half_way(difference, _USUAL_DIFFERENCE)
    return Traits(
        noise_scale,
        difference,
        state["least_difference"],
        growth,
        state["loss_spread"],
        state["coding_errors"],
    )


def gradient_parts(sketches: Floats, batch: Ints) -> Floats:
    """Split the variance of two batches' gradients from each of some devices ([device, 2, number]).

    Return unbiased estimates of the exact mean gradient's squared norm, of the variance of the devices' own
    exact gradients around it, and of one sample's variance around its device's.
    """
    count, means = len(sketches), sketches.mean(axis=1)
    within = np.square(sketches[:, 0] - sketches[:, 1]).sum(axis=1) / 2
    between = np.square(means - means.mean(axis=0)).sum() / max(count - 1, 1) if count > 1 else within[0] / 2
    signal = np.square(means.mean(axis=0)).sum() - between / count
    return np.array([signal, between - within.mean() / 2, (within * batch).mean()])


def update(batch: Ints, bits: Floats, local: bool, feedback: Feedback, state: State) -> State:
    """Return the measurements after a round. `batch` and `bits` are over the chosen."""
    new = {name: state[name] for name in start()} | {"rounds": state["rounds"] + 1}
    losses = feedback.loss_rms[feedback.delivered]
    if len(losses) > 1:
        spread = float(np.log(np.maximum(losses, 1e-30)).var(ddof=1))
        new["loss_spread"] = _MEMORY * state["loss_spread"] + (1 - _MEMORY) * min(spread, _WIDEST)
    if slots := list(feedback.surveys):
        sketches = np.array([survey.sketches for survey in feedback.surveys.values()], dtype=float)
        if size := np.square(sketches).sum() / len(slots):  # Early, large gradients must not count for more.
            new["gradient_parts"] = (
                _MEMORY * state["gradient_parts"] + gradient_parts(sketches, batch[slots]) / size
            )
            new["least_difference"] = min(state["least_difference"], traits(new).difference)
        errors = np.array([survey.coding_error for survey in feedback.surveys.values()]) / error_shape(
            bits[slots]
        )
        usual = _USUAL_ERRORS[local]
        measured = np.clip(np.median(errors), usual / _WIDEST, usual * _WIDEST)
        new["coding_errors"] = np.where(
            np.arange(2) == local, np.sqrt(state["coding_errors"] * measured), state["coding_errors"]
        )
    return new
