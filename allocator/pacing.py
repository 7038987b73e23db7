"""The pace: the effective samples a second that reach the target in time."""

from joulefl.allocator.base import Problem
from joulefl.core.records import Feedback, Observation, State
from joulefl.core.settings.run import Targets


def start(targets: Targets) -> State:
    return {"seen": 0.0}


def samples_per_s(problem: Problem, observation: Observation, state: State) -> float:
    return 5.5 / max(1 - observation.targets.accuracy, 0.01) ** 2 / observation.targets.within_s


def update(
    problem: Problem, observation: Observation, feedback: Feedback, worth: float, state: State
) -> State:
    return {"seen": state["seen"] + worth}
