"""After each round: score the model if that is due, keep the best one, and say whether the run is over."""

import logging
from dataclasses import asdict

from flwr.serverapp import Grid

from joulefl.core.records import Score, State
from joulefl.core.settings.run import NO_DEADLINE_S
from joulefl.server.downlink import Downlink
from joulefl.server.evaluation.estimate import Estimator, finite
from joulefl.server.evaluation.schedule import Schedule
from joulefl.server.evaluation.scoring import Candidate, DeviceScoring, Scoring, ServerScoring
from joulefl.server.evaluation.selection import Selection
from joulefl.server.model import GlobalModel
from joulefl.server.roster import Roster
from joulefl.server.round import Allocation, Quote, Scores, Uploads
from joulefl.server.runs.summary import Verdict
from joulefl.server.training import Training
from joulefl.tasks.base import Trainer

log = logging.getLogger(__name__)

#: A run that has missed its deadline goes on for the target, but no longer than this many times as long.
_MOST_LATE = 10.0
#: What is set aside for the final test, in units of its expected cost.
_RESERVE = 1.4
#: An emulated run with no deadline ends after so many rounds in a row in which nobody trained; or, if every
#: battery is as full as it will ever be, after the second number.
_MOST_EMPTY_ROUNDS, _MOST_FLAT_ROUNDS = 10_000, 30
#: How often the final test looks again for emulated devices that are out of reach.
_MOST_LOOKS = 200


class Evaluator:
    """A target counts as reached only on the whole fleet's test. The best model is chosen by validation."""

    def __init__(
        self,
        allocation: Allocation,
        trainer: Trainer,
        model: GlobalModel,
        roster: Roster,
        downlink: Downlink,
        training: Training,
    ) -> None:
        self._allocation, self._trainer, self._roster, self._training = allocation, trainer, roster, training
        self._scenario, self._metric = allocation.problem.scenario, allocation.metric
        self.estimator, self.schedule = Estimator(allocation, trainer, model), Schedule()
        self._devices = DeviceScoring(allocation, trainer, model, roster, downlink)
        self._scoring: Scoring = (
            ServerScoring(allocation, trainer, model) if trainer.server_has_data else self._devices
        )
        self.last_round = self._scenario.run.rounds
        self.stopped: str | None = None
        self._selection = Selection(self._scoring, training.guard, self._metric.sign)
        self._pending: Candidate | None = None
        """A model that some devices have yet to score. Training goes on meanwhile."""
        self._empty_rounds, self._stalled_s = 0, 0.0

    @property
    def kept(self) -> Candidate | None:
        """The best model so far. Once the run has stopped, its result."""
        return self._selection.kept

    @property
    def resting(self) -> bool:
        """Whether learning has stalled, and the run only waits for a device that is away."""
        return self._stalled_s > 0

    def reserve(self) -> Quote:
        """Return what training must leave of the run's budgets."""
        return Quote() if self._trainer.server_has_data else self._scoring.cost(0.0) * _RESERVE

    def reopen(self) -> None:
        """Let a run go on whose limits or data have changed."""
        self.stopped, self._stalled_s, self._empty_rounds = None, 0.0, 0
        self.schedule.start_again()

    def after_round(self, grid: Grid, uploads: Uploads) -> Scores:
        allocation, schedule, trained = self._allocation, self.schedule, uploads.delivered.any()
        if trained:
            schedule.trained(self._training.cost.joules)
        self._empty_rounds = 0 if trained else self._empty_rounds + 1
        if estimate := self.estimator.after_round(uploads):
            schedule.estimated(estimate, self._metric)
        stopped, candidate = self._limit(), self._tested_on_server()
        if not self._ends_run(candidate):
            candidate = self._scored(grid, candidate, final=bool(stopped))
        met = self._meets(candidate)
        self.stopped = "target" if self._ends_run(candidate) else stopped or self._plateau()
        if self.stopped:
            self._finish(grid, candidate)
            met = met or self._meets(self.kept)
            self.stopped = "target" if self._ends_run(self.kept) else self.stopped
        is_present = candidate and candidate.round == allocation.observation.round
        shown = candidate if is_present or met else None
        if self.stopped and self.kept and (met or self.kept.round == allocation.observation.round):
            shown = self.kept
        return Scores(
            estimate=estimate,
            test=shown.test if shown else None,
            coverage=self._coverage(shown) if shown and shown.tests else None,
            validation=shown.validation.value if shown and shown.validation else None,
            device_scores=self._device_scores(shown) if shown else {},
            met_target=met,
            suspects=self._training.guard.suspect_names,
        )

    def _limit(self) -> str | None:
        """Return the limit that makes this round the last."""
        allocation, run, targets = self._allocation, self._scenario.run, self._allocation.targets
        if self.last_round is not None and allocation.observation.round >= self.last_round:
            return "rounds"
        if limit := self._training.refused or allocation.exceeded(self._training.cost + self.reserve()):
            return limit
        if self._empty_rounds >= _MOST_FLAT_ROUNDS and not allocation.network.is_real:
            if allocation.limits.exhausted.all():
                return "energy"
            if self._empty_rounds >= _MOST_EMPTY_ROUNDS and targets.within_s >= NO_DEADLINE_S:
                return "time"
        late_s = targets.within_s * (_MOST_LATE if run.stop_at_target else 1)
        return "time" if self.last_round is None and allocation.time_s >= late_s else None

    def _tested_on_server(self) -> Candidate | None:
        allocation, period = self._allocation, self._scenario.evaluation.period_rounds
        number = allocation.observation.round
        if not (self._trainer.server_has_data and period and number % period == 0):
            return None
        candidate = self._scoring.candidate()
        candidate.test = finite(
            self._trainer.test(candidate.values, number, self._metric.target(allocation.targets))
        )
        return candidate

    def _scored(self, grid: Grid, candidate: Candidate | None, final: bool) -> Candidate | None:
        """Score the present model if that is due, or else go on with a test that is pending."""
        allocation, schedule = self._allocation, self.schedule
        since_s = allocation.time_s - schedule.scored_s
        allocation.network.begin()
        if self._is_due(since_s, final):
            if self._pending:
                self._keep_better(self._pending)
            candidate = candidate or self._scoring.candidate()
            self._scoring.score(grid, candidate, since_s, final)
            whole_test = None if self._scoring.lacking(candidate) else _value(candidate.test)
            schedule.scored(allocation.time_s, whole_test, self._metric)
        elif self._pending:
            candidate = self._pending
            self._scoring.score(grid, candidate, since_s, final)
        else:
            return candidate
        lacking = self._scoring.lacking(candidate)
        goes_on = self._is_promising(candidate) or self._roster.nodes.keys() & lacking
        self._pending = candidate if lacking and goes_on and candidate.tests and not final else None
        if not self._pending:
            self._keep_better(candidate)
        return candidate

    def _is_promising(self, candidate: Candidate | None) -> bool:
        """Return whether a model meets the target on the devices that have tested it."""
        score = _value(candidate.test) if candidate else None
        return score is not None and self._metric.meets(score, self._allocation.targets)

    def _is_due(self, since_s: float, final: bool) -> bool:
        allocation, schedule, every = self._allocation, self.schedule, self._scenario.evaluation.every_rounds
        is_new = schedule.trained_rounds > schedule.scored_rounds
        if self._trainer.server_has_data:  # Its validation serves only to keep the best model.
            if every == 0 or not (self._keeps_best and is_new):
                return False
            cost_j = self._scoring.cost(since_s).joules
            return (
                bool(self.kept) and schedule.is_small_part(cost_j) if final else schedule.is_curve_due(cost_j)
            )
        if final:
            return is_new or self.kept is None
        if every is not None:
            return every > 0 and allocation.observation.round % every == 0
        cost_j = self._scoring.cost(since_s).joules
        wanted = not (self._is_promising(self._pending) or allocation.totals.reached)
        return schedule.is_curve_due(cost_j) or (
            wanted and schedule.is_test_due(cost_j, self._metric, allocation.targets)
        )

    @property
    def _keeps_best(self) -> bool:
        """A run that tracks a changing task, or is told to go on past its target, keeps its last model."""
        return self._scenario.run.stop_at_target and not self._scenario.changes

    def _keep_better(self, candidate: Candidate) -> None:
        is_first, trusted = self.kept is None, self._selection.trusted(candidate)
        gain = self._selection.offer(candidate, by_merit=self._keeps_best)
        if (score := self._scoring.validation(candidate, trusted)) is not None:
            if is_first:
                self.schedule.start_again()
            self.schedule.validated(gain, score, self._metric, trusted)

    def _plateau(self) -> str | None:
        """A run whose learning has stalled first waits for the devices that are away."""
        allocation, run, targets = self._allocation, self._scenario.run, self._allocation.targets
        may_stop = run.stop_at_target or (self.last_round is None and targets.within_s >= NO_DEADLINE_S)
        score = _value(self.kept.test) if self.kept else None
        if not (may_stop and self.schedule.has_stalled(score, self._metric, targets)):
            return None
        self._stalled_s = self._stalled_s or allocation.time_s
        until_s = targets.within_s if targets.within_s < NO_DEADLINE_S else self._stalled_s + run.patience_s
        away = not self._trainer.server_has_data and set(self._roster.awaited()) - self._roster.nodes.keys()
        return None if away and allocation.time_s < until_s else "plateau"

    def _finish(self, grid: Grid, candidate: Candidate | None) -> None:
        """Settle which model the run keeps, complete its test, and leave it on the devices that want it."""
        selection, kept, on_server = self._selection, self.kept, self._trainer.server_has_data
        if self.stopped == "target" or kept is None or (on_server and self._prefers_last(kept)):
            kept = selection.kept = candidate or self._scoring.candidate()
        if on_server and not self._meets(kept):  # Only a miss is cut short.
            kept.test = finite(self._trainer.test(kept.values, self._allocation.observation.round, None))
        elif self.stopped != "target":
            self._complete_test(grid, kept)
            if not self._meets(kept):
                selection.settle()
        self._allocation.network.begin()
        self._devices.deliver(grid, self.kept or kept)

    def _complete_test(self, grid: Grid, candidate: Candidate) -> None:
        """Ask the devices that have yet to test a model, and wait for emulated ones that are out of reach."""
        allocation = self._allocation
        for _ in range(_MOST_LOOKS):
            lacking = set(self._scoring.lacking(candidate)) & self._roster.nodes.keys()
            away = lacking - set(allocation.problem.admitted(allocation.observation).tolist())
            if lacking - away:
                allocation.network.begin()
                self._scoring.score(grid, candidate, 0.0, final=True)
            pause_s = self._scenario.channel.online_spell_s / 8
            pause = Quote(pause_s, pause_s * allocation.problem.idle_power_w)
            if not away or allocation.network.is_real or allocation.exceeded(pause):
                break
            allocation.wait(pause_s)
            allocation.observe(self._roster.connected())

    def _prefers_last(self, kept: Candidate) -> bool:
        """A last model that was too dear to validate is taken if the last validation was the best."""
        return (
            not self._keeps_best or self.schedule.scored_rounds <= kept.steps < self.schedule.trained_rounds
        )

    def _meets(self, candidate: Candidate | None) -> bool:
        return self._is_promising(candidate) and not (candidate and self._scoring.lacking(candidate))

    def _ends_run(self, candidate: Candidate | None) -> bool:
        return self._scenario.run.stop_at_target and self._meets(candidate)

    def _coverage(self, candidate: Candidate) -> float:
        lacking = len(self._scoring.lacking(candidate))
        return len(candidate.tests) / (len(candidate.tests) + lacking) if lacking else 1.0

    def _device_scores(self, candidate: Candidate) -> dict[str, float | None]:
        names, tests = self._scenario.devices.all_names, sorted(candidate.tests.items())
        return {
            names[device]: _value(finite(self._trainer.score(tally)))
            for device, tally in tests
            if tally.samples
        }

    def result(self) -> Candidate:
        """Return the model that the run keeps, or the present one while the run is still going."""
        return self.kept if self.stopped and self.kept else self._scoring.exact_candidate()

    def verdict(self) -> Verdict:
        kept, names = self.result(), self._scenario.devices.all_names
        scores = self._device_scores(kept)
        if kept.test is None and (broken := [name for name, score in scores.items() if score is None]):
            log.warning("The score is not finite on %s. Check the data there for NaN", ", ".join(broken))
        return Verdict(
            stopped=self.stopped or "rounds",
            round=kept.round,
            score=_value(kept.test),
            test_samples=kept.test.samples if kept.test else 0,
            validation=_value(kept.validation),
            coverage=self._coverage(kept),
            device_scores=scores,
            untested=[names[device] for device in self._scoring.lacking(kept)],
            suspects=self._training.guard.suspect_names,
        )

    def state(self) -> dict[str, State]:
        cost = self._devices.last_cost
        own: State = {
            "stopped": self.stopped,
            "empty_rounds": self._empty_rounds,
            "stalled_s": self._stalled_s,
        }
        own |= {"schedule": asdict(self.schedule), "cost": cost and asdict(cost)}
        pending = {"pending": self._pending.state()} if self._pending else {}
        return self._selection.state() | pending | {"evaluator": own | self.estimator.state()}

    def restore(self, states: dict[str, State]) -> None:
        own = states["evaluator"]
        self.stopped, self._empty_rounds, self._stalled_s = (
            own["stopped"],
            own["empty_rounds"],
            own["stalled_s"],
        )
        self.schedule, self._devices.last_cost = (
            Schedule(**own["schedule"]),
            own["cost"] and Quote(**own["cost"]),
        )
        self._selection.restore(states)
        self._pending = Candidate.restored(states["pending"]) if "pending" in states else None
        if self.kept and self._pending and self.kept.round == self._pending.round:
            self._pending = self.kept
        self.estimator.restore(own)


def _value(score: Score | None) -> float | None:
    return score.value if score else None
