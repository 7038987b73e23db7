"""The estimate of the metric that policies steer by. By default it is free: it comes with the gradients."""

import math
from dataclasses import replace

from msgspec import convert, to_builtins

from joulefl.allocator.base import FORWARD_SHARE
from joulefl.core.errors import PayloadError
from joulefl.core.messages import Reply
from joulefl.core.records import Exchange, Score, State, Tally, Vector
from joulefl.server.evaluation.schedule import RARELY
from joulefl.server.model import GlobalModel
from joulefl.server.round import Allocation, Uploads
from joulefl.tasks.base import Trainer

#: Past this a metric counts as not finite, so that sums of metrics stay finite.
_MOST_METRIC = 1e30
#: However dear an estimate is, it waits for at most so many times `evaluation.period_rounds`.
_MOST_PERIODS = 4


def finite(score: Score | None) -> Score | None:
    return score if score and score.samples and abs(score.value) < _MOST_METRIC else None


def checked(trainer: Trainer, samples: int, state: bytes) -> Tally | None:
    """Return a device's tally, or None if it is not one of this task's."""
    try:
        return trainer.merge([Tally(samples, state)])
    except PayloadError:
        return None


def validation_on_server(allocation: Allocation, trainer: Trainer, samples: int, seconds: float) -> Exchange:
    """Return the server's scoring of samples beside the rounds, at the slowest clock that takes `seconds`."""
    server, nobody = allocation.problem.scenario.server, allocation.problem.nobody()
    cycles = samples * FORWARD_SHARE * trainer.cycles_per_sample
    freq_hz = min(max(cycles / max(seconds, 1e-9), server.freq_min_hz), server.freq_max_hz)
    exchange = allocation.problem.exchange(replace(nobody, server_freq_hz=freq_hz))
    return replace(exchange, purpose="validation", server_cycles=cycles)


class Estimator:
    """A metric that is no mean over samples, such as F1, is pooled until enough samples stand behind it."""

    def __init__(self, allocation: Allocation, trainer: Trainer, model: GlobalModel) -> None:
        self._allocation, self._trainer, self._model = allocation, trainer, model
        self._settings = allocation.problem.scenario.evaluation
        self.additive = trainer.additive
        self._pool = Tally()
        self._last_s = self._last_j = 0.0
        """The run's time and energy at the server's last validation."""

    @property
    def _source(self) -> str:
        source, trainer = self._settings.source, self._trainer
        if trainer.server_has_data:
            return source if trainer.mergeable else "server"
        return "clients" if source == "server" else source

    def _is_due(self) -> bool:
        period = self._settings.period_rounds
        return period > 0 and self._allocation.observation.round % period == 0

    def samples_for_each(self) -> int:
        """Return the validation samples that each chosen device is to score."""
        count = len(self._allocation.decision.devices)
        asked = self._source == "clients" and self._is_due() and count
        return math.ceil(self._settings.validation_samples / count) if asked else 0

    def after_round(self, uploads: Uploads) -> Score | None:
        if self._source == "server":
            return self._on_server(self._model.scored_values()) if self._is_due() else None
        if self._source == "clients" and not self._is_due():
            return None
        trusted = sorted(uploads.replies.keys() - uploads.failures.keys() - uploads.scales.keys())
        self._pool = self._trainer.merge(
            [self._pool, *filter(None, (self._tally(uploads.replies[d]) for d in trusted))]
        )
        if self._pool.samples < (1 if self.additive else self._settings.validation_samples):
            return None
        pool, self._pool = self._pool, Tally()
        return finite(self._trainer.score(pool))

    def _tally(self, reply: Reply) -> Tally | None:
        return checked(self._trainer, reply.tally_samples, reply.tally)

    def _on_server(self, values: Vector) -> Score | None:
        allocation, settings = self._allocation, self._settings
        seconds = settings.period_rounds * allocation.targets.latency_s
        may_wait = False
        if settings.source != "server":  # In the place of a free estimate, it waits until it costs little.
            seconds = allocation.time_s - self._last_s
            may_wait = allocation.observation.round % (_MOST_PERIODS * settings.period_rounds) > 0
        most = allocation.quote(
            validation_on_server(allocation, self._trainer, settings.validation_samples, seconds)
        )
        if allocation.exceeded(most) or (
            may_wait and allocation.energy_j - self._last_j < RARELY * most.joules
        ):
            return None
        if (score := self._trainer.validate(values, allocation.observation.round)) is not None:
            allocation.book(
                allocation.background_charge(
                    validation_on_server(allocation, self._trainer, score.samples, seconds)
                )
            )
        self._last_s, self._last_j = allocation.time_s, allocation.energy_j
        return finite(score)

    def state(self) -> State:
        return {"pool": to_builtins(self._pool), "estimated": [self._last_s, self._last_j]}

    def restore(self, state: State) -> None:
        self._pool = convert(state["pool"], Tally)
        self._last_s, self._last_j = state["estimated"]
