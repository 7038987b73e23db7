"""The Flower `ClientApp`: join a run, compute and quantize gradients, score held-out data."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from joulefl.client.hardware.instruments import Instruments
from joulefl.client.worker import Worker
from joulefl.core.errors import InputError, PayloadError
from joulefl.core.identity import require_same_task
from joulefl.core.messages import RECORD, Fields, Setup, TestRequest, TrainRequest
from joulefl.core.probes import PROBE, ProbeRequest
from joulefl.core.scenario import Scenario
from joulefl.tasks.base import Trainer


@dataclass(frozen=True)
class Local:
    """What the device's own command line says. Code comes from here alone, never from the server."""

    task: str | None = None
    data_dir: str | None = None
    plugins: tuple[str, ...] = ()
    instruments: Instruments = field(default_factory=Instruments)
    save_model: Path | None = None
    """Where to keep the run's final model."""


def make_client_app(local: Local | None = None, trainer: Trainer | None = None) -> ClientApp:
    """Return the app of a device. A simulation passes its `trainer`, and with it vouches for the scenario.

    A device's name is the one that it proved to the server, else `name` in its node config, else the
    scenario's name at its `partition-id`.
    """
    app, own = ClientApp(), local or Local()
    workers: dict[str, Worker] = {}

    def worker_for(scenario_json: str) -> Worker:
        if scenario_json not in workers:
            scenario = _read_scenario(scenario_json)
            workers.clear()
            scenario = scenario if trainer else _on_this_device(scenario, own)
            workers[scenario_json] = Worker(scenario, trainer, own.instruments, save_model=own.save_model)
        return workers[scenario_json]

    def joined(context: Context) -> tuple[Worker, int]:
        if RECORD not in context.state:
            raise PayloadError("asked to work before joining a run")
        record = context.state[RECORD]
        worker = worker_for(str(record["scenario"]))
        return worker, worker.indices[str(record["name"])]

    @app.query()
    def join(message: Message, context: Context) -> Message:
        setup = Setup.read(message.content)
        worker = worker_for(setup.scenario)
        name = setup.name or _configured_name(context, worker.names)
        if name not in worker.indices:
            raise InputError(f"the server's scenario has no device named {name!r}: see devices.names")
        if not trainer and not worker.scenario.task.accept_changes:
            require_same_task(setup.identity, worker.trainer.identity, "this device's task")
        context.state[RECORD] = ConfigRecord({"scenario": setup.scenario, "name": name})
        return _reply(message, worker.hello(name))

    @app.query(PROBE)
    def probe(message: Message, context: Context) -> Message:
        worker, device = joined(context)
        return _reply(message, worker.probe(device, ProbeRequest.read(message.content)))

    @app.train()
    def train(message: Message, context: Context) -> Message:
        worker, device = joined(context)
        return _reply(message, worker.train(device, TrainRequest.read(message.content)))

    @app.evaluate()
    def test(message: Message, context: Context) -> Message:
        worker, device = joined(context)
        return _reply(message, worker.test(device, TestRequest.read(message.content)))

    return app


def _reply(message: Message, fields: Fields) -> Message:
    return Message(RecordDict({RECORD: ConfigRecord(fields.record())}), reply_to=message)


def _read_scenario(text: str) -> Scenario:
    """Return the server's scenario. Its profiles come resolved, so one that names a file is not ours."""
    with suppress(ValueError, TypeError, KeyError):
        if "profile" not in json.loads(text)["devices"]:
            return Scenario.model_validate_json(text)
    raise InputError("the server's scenario is not valid here: install the same joulefl")


def _configured_name(context: Context, names: tuple[str, ...]) -> str:
    config = context.node_config
    partition = config.get("partition-id")
    by_partition = names[partition] if isinstance(partition, int) and 0 <= partition < len(names) else ""
    return str(config.get("name", by_partition))


def _on_this_device(scenario: Scenario, local: Local) -> Scenario:
    """Put the device's own code and data in the place of whatever the server names."""
    task, codec = scenario.task, scenario.codec
    if task.factory and not local.task:
        raise InputError(
            "the server runs a task of its own: give this device's copy with --task file.py:function"
        )
    if ":" in codec.name:
        wanted = codec.name.rpartition(":")[2]
        own = [plugin for plugin in local.plugins if plugin.endswith(f":{wanted}")]
        if not own:
            raise InputError(
                f"the server uses a codec of its own: give this device's copy with --plugin file.py:{wanted}"
            )
        scenario = scenario.edited("codec", name=own[0])
    built_in_data_is_here = not local.task and task.data_dir and Path(task.data_dir).is_dir()
    data_dir = local.data_dir or (task.data_dir if built_in_data_is_here else None)
    scenario = scenario.edited("task", factory=local.task, data_dir=data_dir)
    return scenario.edited("run", device="cpu").edited("evaluation", device=None)
