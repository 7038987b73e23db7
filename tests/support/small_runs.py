"""Small runs for tests."""

import joulefl
from joulefl.server.callbacks.base import Callback

#: LMS under a plain plan: a round takes about a millisecond.
LMS = {
    "task.dataset": "lms",
    "policy.name": "fixed",
    "policy.plan.bits": 8,
    "codec.name": "uniform",
    "optimizer.name": "sgd",
    "optimizer.learning_rate": 0.02,
    "run.rounds": 40,
    "run.stop_at_target": False,
}
#: The CNN, for a few rounds and with little evaluation.
CNN = {
    "devices.count": 3,
    "policy.name": "fixed",
    "policy.plan.batch": 1,
    "run.rounds": 4,
    "evaluation.every_rounds": 2,
    "evaluation.test_samples": 32,
    "evaluation.validation_samples": 8,
}


def run(base, overrides=None, **options):
    return joulefl.run("mnist", overrides=base | (overrides or {}), **{"report": False} | options)


class Interrupt(Callback):
    """Presses Ctrl-C after a round."""

    def __init__(self, round_number):
        self.round_number = round_number

    def after_round(self, status, record):
        if record.round == self.round_number:
            raise KeyboardInterrupt


def results(folder):
    return {
        name: (folder / name).read_bytes() for name in ("rounds.jsonl", "model.safetensors", "summary.json")
    }


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def set_options(overrides):
    """Return overrides as command-line options."""
    spelled = {
        key: str(value).lower() if isinstance(value, bool) else value for key, value in overrides.items()
    }
    return [f"--set={key}={value}" for key, value in spelled.items()]
