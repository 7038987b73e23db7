"""What is learned: LMS, the papers' CNN, or a user's own model."""

from joulefl.core.scenario import Scenario
from joulefl.tasks.base import Trainer


def make_trainer(scenario: Scenario) -> Trainer:
    """Return the scenario's task. Only a torch task imports torch."""
    if scenario.task.factory is None and scenario.task.dataset == "lms":
        from joulefl.tasks.lms import LmsTrainer

        return LmsTrainer(scenario)
    from joulefl.tasks.device_trainer import DeviceTrainer
    from joulefl.tasks.factory import load_task
    from joulefl.tasks.split_trainer import SplitTrainer

    task = load_task(scenario.task)
    return (SplitTrainer if task.train is not None else DeviceTrainer)(scenario, task)
