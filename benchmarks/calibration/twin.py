"""Peaks on the real card beside those on its simulated twin: `python benchmarks/calibration/twin.py H100`."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ZOO = Path(__file__).resolve().parent / "recipes" / "zoo.py"


def peaks(launcher: list[str], jobs: int) -> dict[tuple[str, str], list[int]]:
    """What each model and mode allocated and reserved at most."""

    def share(index: int) -> str:
        with tempfile.TemporaryDirectory() as folder:
            command = [*launcher, str(ZOO), str(index), str(jobs)]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
        return done.stdout

    with ThreadPoolExecutor(jobs) as pool:
        rows = map(json.loads, "".join(pool.map(share, range(jobs))).splitlines())
    return {(name, mode): sizes for name, mode, *sizes in rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", help="what --simulate-gpu calls this machine's card")
    parser.add_argument("--jobs", type=int, default=1, help="each takes up to 5 GiB of the card")
    options = parser.parse_args()
    real = peaks([sys.executable], options.jobs)
    twin = peaks(["whyoom", "run", "--simulate-gpu", options.card], options.jobs)
    errors = {key: [twin[key][which] / real[key][which] - 1 for which in (0, 1)] for key in real}
    for key, (allocated, reserved) in sorted(errors.items()):
        print(f"{', '.join(key):32} {real[key][0] >> 20:5} MiB {allocated:+.1%}, reserved {reserved:+.1%}")
    for mode in dict.fromkeys(mode for _, mode in real):
        allocated, reserved = zip(*(error for key, error in errors.items() if key[1] == mode), strict=True)
        cells = [mode, len(allocated), sum(abs(error) <= 0.01 for error in allocated)]
        for each in allocated, reserved:
            cells.append(f"{statistics.median(map(abs, each)):.1%} ({min(each):+.1%} to {max(each):+.1%})")
        print(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
