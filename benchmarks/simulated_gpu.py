"""Seconds to an answer on the simulated GPU: `python benchmarks/simulated_gpu.py [MODEL…]`.

Each model trains for a few steps under `whyoom run --simulate-gpu`. The answer's time is that of the
whole command, report included, less the program's own imports and building of the model.
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPEATS = 3
WORKLOADS = Path(__file__).resolve().parent.parent / "scripts" / "workloads.py"
MODELS = ["convnext-base", "resnet-50", "vit-l-16", "lstm", "gpt-2"]


def measure(model):
    with tempfile.TemporaryDirectory() as folder:
        command = ["whyoom", "run", "--simulate-gpu", "A100-80GB", str(WORKLOADS), model]
        started = time.perf_counter()
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        whole = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(done.stdout.splitlines()[-1])
    return result["batch"], result["allocated"] / 2**30, result["training"], whole - result["set-up"], whole


def main():
    print("| model | batch | peak | training steps | answer | whole command |\n|---|--:|--:|--:|--:|--:|")
    for model in sys.argv[1:] or MODELS:
        runs = [measure(model) for _ in range(REPEATS)]
        batch, peak, *seconds = map(statistics.median, zip(*runs, strict=True))
        print(f"| {model} | {batch} | {peak:.2f} GiB |", *(f"{part:.2f} s |" for part in seconds), flush=True)


if __name__ == "__main__":
    main()
