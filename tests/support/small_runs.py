"""Small runs for tests."""

import joulefl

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


def set_options(overrides):
    """Return overrides as command-line options."""
    spelled = {
        key: str(value).lower() if isinstance(value, bool) else value for key, value in overrides.items()
    }
    return [f"--set={key}={value}" for key, value in spelled.items()]
