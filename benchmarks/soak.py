"""The services' memory over 5,000 rounds, and a run of 100 client processes. Name one part to run it alone.

Both use the LMS task, the remote emulator and mutual TLS, with every device working in every round.
"""

import sys
import tempfile
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

from services import Site, free_address, lms_settings, outcomes

MARKS = (500, 1000, 2000, 3000, 4000, 5000)
CROWD, CROWD_ROUNDS = 100, 50


def resident_mb(*processes) -> float:
    return max(psutil.Process(process.pid).memory_info().rss for process in processes) / 1e6


def memory(folder: Path) -> None:
    with Site(folder, lms_settings(3)) as site:
        emulator, clients = site.emulator(), site.clients()
        server = site.server("--metrics", free_address(), remote=True)
        services = {"Server, with metrics": [server], "Emulator": [emulator], "Largest of 3 clients": clients}
        site.next_round()
        readings, played = [], 0
        with (site.out / "rounds.jsonl").open("rb") as log:
            for mark in MARKS:
                while (played := played + log.read().count(b"\n")) < mark:
                    assert server.poll() is None, server.output
                    time.sleep(0.2)
                readings.append([resident_mb(*processes) for processes in services.values()])
    print(f"| Resident MB at round | {' | '.join(f'{mark:,}' for mark in MARKS)} |")
    print("| --- |" + " ---: |" * len(MARKS))
    for name, row in zip(services, zip(*readings, strict=True), strict=True):
        print(f"| {name} | {' | '.join(f'{mb:.1f}' for mb in row)} |")
    print()


def crowd(folder: Path) -> None:
    with Site(folder, lms_settings(CROWD, rounds=CROWD_ROUNDS, join_timeout_s=600)) as site:
        site.emulator()
        server, clients = site.server(remote=True), site.clients()
        statuses = [process.wait(900) for process in (server, *clients)]
        whole = sum(list(outcomes(line).values()) == ["ok"] * CROWD for line in site.rounds())
    print("| Client processes | Rounds | Rounds with every gradient | Processes that exited 0 |")
    print("| ---: | ---: | ---: | ---: |")
    print(f"| {CROWD} | {len(site.rounds())} | {whole} | {statuses.count(0)} of {len(statuses)} |")


if __name__ == "__main__":
    for part in (memory, crowd):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
