"""Times `whyoom check` beside `ruff check` on installed packages.

    python benchmarks/check.py [PACKAGE ...]

Use a release build (`make build PROFILE=--release`). The runs are interleaved, and ruff runs twice in
each round: the ratio between its two timings shows how noisy the machine is.
"""

import importlib.util
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PACKAGES = ["torchvision", "timm", "lightning", "transformers"]
ROUNDS = 9
BIN = Path(sys.executable).parent
RUFF = [BIN / "ruff", "check", "--isolated", "--no-cache", "--output-format", "json"]
WHYOOM = [BIN / "whyoom", "check", "--output-format", "json"]


def timed(command):
    """Wall and CPU seconds."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode not in (0, 1):
        sys.exit(done.stderr)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def copy_sources(package, folder):
    """Both tools skip site-packages, and must be given the same files."""
    spec = importlib.util.find_spec(package)
    if spec is None:
        sys.exit(f"{package} is not installed; run `uv pip install --group bench`")
    root = Path(spec.submodule_search_locations[0])
    sources = list(root.rglob("*.py"))
    for source in sources:
        copy = folder / source.relative_to(root)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    return len(sources)


def main():
    print("| package | files | ruff | whyoom | ratio | CPU ratio | ruff against itself |")
    print("|---|---|---|---|---|---|---|")
    for package in sys.argv[1:] or PACKAGES:
        with tempfile.TemporaryDirectory() as folder:
            files = copy_sources(package, Path(folder))
            rounds = [[timed([*tool, folder]) for tool in (RUFF, WHYOOM, RUFF)] for _ in range(ROUNDS)]
        ruff, ours, control = (
            [statistics.median(times) for times in zip(*runs, strict=True)]
            for runs in zip(*rounds, strict=True)
        )
        ratios = [ours[0] / ruff[0], ours[1] / ruff[1], control[0] / ruff[0]]
        cells = [
            package,
            files,
            f"{ruff[0]:.2f} s",
            f"{ours[0]:.2f} s",
            *(f"{ratio:.2f}" for ratio in ratios),
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
