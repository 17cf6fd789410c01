"""What watching costs, beside other profilers: interleaved runs, as ratios to the same loop unwatched.

Each program times its own loop, so imports are left out and censuses are not. `plain` runs twice in
every round; its ratio to itself is the noise. With --instructions, callgrind counts the instructions
of a long and a short loop, in the program's own process, and the ratio is of the differences.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = """
import contextlib, os, sys, time, torch
from torch import nn

loop, steps, tool = sys.argv[1], int(sys.argv[2]), sys.argv[3]
device = "cuda" if loop == "gpu" else "cpu"
if loop == "cnn":
    shape, head = (16, 3, 32, 32), [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), *head]
else:
    shape, layers = (4, 8), [nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)]
model = nn.Sequential(*layers)
optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.001)
if tool == "memory history":
    torch.cuda.memory._record_memory_history(max_entries=100_000)
profiled = tool == "torch.profiler"
with torch.profiler.profile(profile_memory=True) if profiled else contextlib.nullcontext():
    start = time.perf_counter()
    for _ in range(steps):
        loss = model(torch.randn(shape, device=device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print("seconds", time.perf_counter() - start, flush=True)
    if profiled:
        os._exit(0)  # Its report takes minutes, and is not counted.
"""
STEPS = {"tiny": 8000, "cnn": 200, "gpu": 6000}
PYTHON = [sys.executable]
SIMULATED = ["whyoom", "run", "--simulate-gpu", "1GiB"]
ON_CPU = {
    "plain": PYTHON,
    "plain again": PYTHON,
    "whyoom": ["whyoom", "run"],
    "memray": [*PYTHON, "-m", "memray", "run", "-qf", "-o", "memray.bin"],
    "Scalene": [*PYTHON, "-m", "scalene", "run", "--memory"],
    "torch.profiler": PYTHON,
}
UNRECORDED = [*SIMULATED, "--", "env", "-u", "WHYOOM_RECORDING", *PYTHON]
ON_GPU = {"plain": UNRECORDED, "plain again": UNRECORDED, "whyoom": SIMULATED, "memory history": UNRECORDED}


def run(command: list[str], folder: str) -> str:
    env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if "seconds" not in done.stdout:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return done.stdout + done.stderr


def timed(loop: str, rounds: int, peer_rounds: int, folder: str) -> None:
    tools = ON_GPU if loop == "gpu" else ON_CPU
    ratios: dict[str, list[float]] = {tool: [] for tool in tools}
    for turn in range(rounds):
        chosen = list(tools) if turn < peer_rounds else list(tools)[:3]
        seconds = {}
        for tool in chosen[turn % 3 :] + chosen[: turn % 3]:
            output = run([*tools[tool], "loop.py", loop, str(STEPS[loop]), tool], folder)
            seconds[tool] = float(re.findall(r"seconds (\S+)", output)[0])
        for tool in chosen:
            ratios[tool].append(seconds[tool] / seconds["plain"])
    for tool, values in list(ratios.items())[1:]:
        if values:
            spread = f"{min(values):.3f} to {max(values):.3f}, {len(values)} rounds"
            print(f"{loop:5} {tool:15} {statistics.median(values):.3f}x ({spread})", flush=True)


def counted(loop: str, folder: str) -> None:
    def instructions(prefix: list[str], steps: int) -> int:
        callgrind = [
            "valgrind",
            "--tool=callgrind",
            "--callgrind-out-file=/dev/null",
            "--child-silent-after-fork=yes",
        ]
        output = run([*prefix, *callgrind, *PYTHON, "loop.py", loop, str(steps), "none"], folder)
        return int(re.findall(r"Collected : (\d+)", output)[0])

    short, long = STEPS[loop] // 40, STEPS[loop] // 8
    plain, watched = (
        instructions(prefix, long) - instructions(prefix, short) for prefix in ([], ["whyoom", "run", "--"])
    )
    print(f"{loop:5} instructions    {watched / plain:.4f}x ({plain // (long - short):,} a step unwatched)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="*", default=list(STEPS), help=" ".join(STEPS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--peer-rounds", type=int, default=3, help="how many of the rounds include other tools"
    )
    parser.add_argument("--instructions", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "loop.py").write_text(PROGRAM)
        for loop in arguments.loops:
            if arguments.instructions:
                counted(loop, folder)
            else:
                timed(loop, arguments.rounds, arguments.peer_rounds, folder)


if __name__ == "__main__":
    main()
