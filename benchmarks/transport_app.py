"""A Flower app that moves bytes and computes nothing. `transport.py` runs it on each runtime."""

import json
import os
import time
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

DEVICES = 4
#: Bytes down and up: 70,000 weights at 3 bits each way, and 109,000 as float32 and at 4 bits.
SMALL, LARGE = (26_000, 26_000), (435_000, 55_000)
_NOISE = os.urandom(max(LARGE))

client = ClientApp()
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    gradient = _NOISE[: message.content["fields"]["reply_bytes"]]
    return Message(RecordDict({"fields": ConfigRecord({"gradient": gradient})}), reply_to=message)


def round_times_s(grid: Grid, rounds: int, sizes: tuple[int, int]) -> list[float]:
    """Wait for all devices, and return the wall-clock time of each round."""
    deadline = time.monotonic() + 120
    while len(nodes := list(grid.get_node_ids())) < DEVICES:
        assert time.monotonic() < deadline, "not all devices connected"
        time.sleep(0.2)
    times_s, fields = [], {"weights": _NOISE[: sizes[0]], "reply_bytes": sizes[1]}
    for _ in range(rounds):
        began = time.perf_counter()
        messages = [Message(RecordDict({"fields": ConfigRecord(fields)}), node, "train") for node in nodes]
        replies = list(grid.send_and_receive(messages, timeout=200))
        times_s.append(time.perf_counter() - began)
        assert [len(reply.content["fields"]["gradient"]) for reply in replies] == [sizes[1]] * DEVICES
    return times_s


@server.main()
def main(grid: Grid, context: Context) -> None:
    times_s = round_times_s(grid, int(context.run_config["rounds"]), SMALL)
    Path(str(context.run_config["out"])).write_text(json.dumps(times_s))
