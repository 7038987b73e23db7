"""Time every feature through every interface, and print the tables of docs/speed.md.

The peers are optional: `pip install 'joulefl[ray]'` for Flower's simulation, and `pip install pfl`.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import speed_features
import speed_interfaces
import speed_targets
from speed_measure import CPU_TIME, print_table

SECTIONS = {
    section.__name__: section
    for section in (
        speed_targets.startup,
        speed_targets.peers,
        speed_targets.decisions,
        speed_targets.lms,
        speed_targets.report,
        speed_features.scaling,
        speed_features.features,
        speed_interfaces.interfaces,
        speed_interfaces.containers,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for a busy machine")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(unknown)}: choose from {', '.join(SECTIONS)}")
    if arguments.cpu_time:
        os.environ[CPU_TIME] = "1"
    if sys.dont_write_bytecode:
        print("PYTHONDONTWRITEBYTECODE is set, so each start-up may include compiling the libraries.\n")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.sections or SECTIONS:
            began, folder = time.monotonic(), Path(scratch) / name
            folder.mkdir(exist_ok=True)
            print(f"## {name}\n\n{SECTIONS[name].__doc__}\n")
            print_table(SECTIONS[name](folder))
            print(f"\n({time.monotonic() - began:.0f} s)\n", flush=True)


if __name__ == "__main__":
    main()
