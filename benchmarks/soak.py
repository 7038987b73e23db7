"""A week's events in a few minutes, on a server and four devices as real processes: docs/results.md.

The run is then asked for its best model, and must end by itself with that model on every device. It needs
Linux, and root for the small file system that it fills.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file
from throttle import Link

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import stations
from services import Site, free_address, outcomes

from joulefl.core.connection import split_address
from joulefl.server.runs.folder import read_summary

NAMES, FIRST_READINGS, STEADY_S = ("north", "east", "south", "west"), 1000, 30.0
SETTINGS = {
    "network": {"real": True},
    "task": {"factory": f"{stations.__file__}:task"},
    "devices": {"names": NAMES, "idle_power_w": 2.7},
    "run": {"reply_timeout_s": 5.0},
}
#: Until the events are over, nothing ends the run.
ENDLESS = ("--set", "run.stop_at_target=false", "--set", "run.rounds=100000000")


class Soak:
    def __init__(self, site: Site, link: Link) -> None:
        self.site, self.link, self.began_s = site, link, time.monotonic()
        self.runs, site.out = site.folder / "disk", site.folder / "disk/run-0001"
        for device, name in enumerate(NAMES):
            stations.log_readings(site.folder / name, device, FIRST_READINGS)
            self.set_charge(name, 90)
        self.server, self.clients = self.start_server(*ENDLESS), {name: self.start(name) for name in NAMES}

    def start_server(self, *options: str):
        return self.site.server("--runs", self.runs, "--metrics", free_address(), *options)

    def start(self, name: str):
        options = ["--task", SETTINGS["task"]["factory"], "--data-dir", name, "--save-model", f"{name}.model"]
        options += ["--battery", f"command:cat {name}.charge"]
        return self.site.client(name, *options, address=self.link.address)

    def set_charge(self, name: str, percent: int) -> None:
        (self.site.folder / f"{name}.charge").write_text(f"{percent}%")

    def works(self, *names: str) -> None:
        for name in names:
            self.site.next_round(lambda line, name=name: outcomes(line).get(name) == "ok")

    def survived(self, event: str) -> None:
        self.works(*NAMES)
        server, *clients = (
            psutil.Process(each.pid).memory_info().rss / 1e6 for each in (self.server, *self.clients.values())
        )
        cells = f"{time.monotonic() - self.began_s:.0f} | {len(self.site.rounds())}"
        print(f"| {event} | {cells} | {server:.1f} | {max(clients):.1f} |", flush=True)

    def reboot_device(self) -> None:
        self.clients["east"].kill()
        self.works("north")
        self.clients["east"] = self.start("east")

    def reboot_server(self, *options: str) -> None:
        self.server.kill()
        self.server.wait()
        self.server = self.start_server(*options)
        self.server.says("connected", times=len(NAMES))

    def unplug_router(self) -> None:
        self.link.plugged = False
        self.server.says("disconnected", times=len(NAMES))
        self.link.plugged = True

    def fill_disk(self) -> None:
        subprocess.run(["dd", "if=/dev/zero", f"of={self.runs}/filler", "bs=4k"], capture_output=True)
        self.server.says("waits until there is room")
        (self.runs / "filler").unlink()

    def grow_data(self) -> None:
        for device, name in enumerate(NAMES):
            stations.log_readings(self.site.folder / name, device, 3 * FIRST_READINGS)

    def glitch(self) -> None:
        (switch := self.site.folder / "south.glitch").write_text("65535")
        self.site.next_round(lambda line: line.get("suspects") == ["south"])
        switch.unlink()
        self.server.says("south has recovered")

    def drain_battery(self) -> None:
        def is_flat(line: dict) -> bool:
            return line.get("charge_j", {}).get("west") == 0

        self.set_charge("west", 1)
        first = self.site.next_round(is_flat)["round"]
        self.site.next_round(after=first + 50)
        assert not any("west" in outcomes(line) for line in self.site.rounds()[first : first + 50])
        self.set_charge("west", 80)

    def run(self) -> None:
        events = {
            "The start": lambda: None,
            "A device reboots": self.reboot_device,
            "The server reboots": lambda: self.reboot_server(*ENDLESS),
            "The router fails": self.unplug_router,
            "The disk fills": self.fill_disk,
            "The data triples": self.grow_data,
            "A sensor glitches": self.glitch,
            "A battery is flat, then charged": self.drain_battery,
            "A quiet spell": lambda: time.sleep(STEADY_S),
            "Another": lambda: time.sleep(STEADY_S),
        }
        print("| After | Seconds | Rounds | Server, MB | Largest client, MB |\n| --- |" + " ---: |" * 4)
        for name, event in events.items():
            event()
            self.survived(name)
        self.reboot_server()
        for process in (self.server, *self.clients.values()):
            process.ends(0)
        self.check_models()

    def check_models(self) -> None:
        summary, folder, model, scores = read_summary(self.site.out), self.site.folder, stations.model(), []
        assert len({(folder / f"{name}.model").read_bytes() for name in NAMES}) == 1
        for device, name in enumerate(NAMES):
            model.load_state_dict(load_file(folder / f"{name}.model"))
            stations.log_readings(folder / "later", device + len(NAMES), 5000)
            data = stations.Readings(folder / "later")
            nearest = -torch.cdist(data.inputs, torch.from_numpy(stations.CENTRES).float())
            scores.append([stations.accuracy(each, data.labels) for each in (model(data.inputs), nearest)])
        learned, best = torch.tensor(scores).mean(0)
        print(
            f"\nIt stopped ({summary['stopped']}) after {summary['rounds']} rounds and "
            f"{time.monotonic() - self.began_s:.0f} s, with a test score of {summary['test_accuracy']:.3f}. "
            f"On new readings the devices' copies score {learned:.3f}, and the best possible rule {best:.3f}."
        )


if __name__ == "__main__":
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (disk := scratch / "disk").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "soak", disk], check=True)
        stack.callback(subprocess.run, ["umount", disk])
        site = stack.enter_context(Site(scratch, SETTINGS))
        Soak(site, stack.enter_context(closing(Link(split_address(site.address)[1], 40e6, 0.005)))).run()
