"""A Flower app that moves the CNN's bytes and computes nothing. `transport.py` runs it on each runtime."""

import json
import os
import time
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

DEVICES, DOWN_BYTES, UP_BYTES = 9, 435_000, 55_000
MODEL, GRADIENT = os.urandom(DOWN_BYTES), os.urandom(UP_BYTES)

client = ClientApp()
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    assert len(message.content["fields"]["weights"]) == DOWN_BYTES
    return Message(RecordDict({"fields": ConfigRecord({"gradient": GRADIENT})}), reply_to=message)


def round_times_s(grid: Grid, rounds: int) -> list[float]:
    """Wait for all devices, and return the wall-clock time of each round."""
    deadline = time.monotonic() + 120
    while len(nodes := list(grid.get_node_ids())) < DEVICES:
        assert time.monotonic() < deadline, "not all devices connected"
        time.sleep(0.2)
    times_s = []
    for _ in range(rounds):
        began = time.perf_counter()
        messages = [
            Message(RecordDict({"fields": ConfigRecord({"weights": MODEL})}), n, "train") for n in nodes
        ]
        replies = list(grid.send_and_receive(messages, timeout=200))
        times_s.append(time.perf_counter() - began)
        assert [len(reply.content["fields"]["gradient"]) for reply in replies] == [UP_BYTES] * DEVICES
    return times_s


@server.main()
def main(grid: Grid, context: Context) -> None:
    times_s = round_times_s(grid, int(context.run_config["rounds"]))
    Path(str(context.run_config["out"])).write_text(json.dumps(times_s))
