"""What watching costs, beside other profilers, as ratios to the same loop unwatched.

A shared machine's speed drifts within seconds, so all the programs of a round are alive at once and take
turns, a few steps at a time. Each times its own turns: imports are left out, and pauses for a census
are not. `plain` runs twice in every round; its ratio to itself is the noise.

The whole run has the costs that come once, such as the first census. The median turn does not, and is
what a long run tends to.

With --instructions, callgrind counts the instructions of the loop in the program's own process, after a
warm-up. It does not see the kernel's.

With --beside, another installation's `whyoom`, such as the last release's, runs in every round too, and
the sizes of both recordings are given. It has a simulated GPU of its own, which also runs unrecorded.
"""

import argparse
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

PROGRAM = """
import contextlib, os, sys, threading, time, torch
from torch import nn

loop, tool = sys.argv[1:]
if loop != "lone":
    # CUDA, OpenMP, NumPy or tqdm give nearly every job a second thread, after which glibc's locks cost more.
    threading.Thread().start()
device = "cuda" if loop in ("gpu", "transformer") else "cpu"
if loop == "cnn":
    shape, head = (16, 3, 32, 32), [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)]
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), *head]
elif loop == "transformer":
    shape, layers = (8, 128, 256), [nn.TransformerEncoderLayer(256, 4, batch_first=True) for _ in range(4)]
else:
    shape, layers = (4, 8), [nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 1)]
model = nn.Sequential(*layers)
optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.001)
if tool == "memory history":
    torch.cuda.memory._record_memory_history(max_entries=100_000)
cores = sorted(os.sched_getaffinity(0))
profiled = tool == "torch.profiler"
with torch.profiler.profile(profile_memory=True) if profiled else contextlib.nullcontext():
    print("ready", os.getpid(), flush=True)
    for turn, steps in enumerate(iter(sys.stdin.readline, "")):
        # Cores differ in speed too, so every program begins this turn on the same one.
        os.sched_setaffinity(0, [cores[turn % len(cores)]])
        os.sched_setaffinity(0, cores)
        start = time.perf_counter()
        for _ in range(int(steps)):
            loss = model(torch.randn(shape, device=device)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()
        print("seconds", time.perf_counter() - start, flush=True)
    if profiled:
        os._exit(0)  # Its report takes minutes, and is not counted.
"""
STEPS = {"tiny": 20_000, "lone": 20_000, "cnn": 600, "gpu": 12_000, "transformer": 1_500}
COUNTED_STEPS = {"tiny": 5_000, "lone": 5_000, "cnn": 20}
TURNS = 100
# Whether malloc returns its memory after every step is a matter of luck, worth a tenth of the CNN's time.
STEADY_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
ENVIRONMENT = {**os.environ, **STEADY_MALLOC, "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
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
ON_CARD = {"plain": PYTHON, "plain again": PYTHON, "whyoom": ["whyoom", "run"], "memory history": PYTHON}
PEERS = ("memray", "Scalene", "torch.profiler", "memory history")


def start(command: list[str], folder: str) -> subprocess.Popen[str]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, text=True, **pipes)


def answer(program: subprocess.Popen[str], word: str) -> str:
    assert program.stdout
    for line in program.stdout:
        if line.startswith(word):
            return line.split()[1]
    sys.exit(f"{program.args} failed")


def take_turn(program: subprocess.Popen[str], steps: int) -> float:
    print(steps, file=program.stdin, flush=True)
    return float(answer(program, "seconds"))


def play_round(loop: str, commands: dict[str, list[str]], folder: str) -> dict[str, list[float]]:
    programs = {tool: start([*command, "loop.py", loop, tool], folder) for tool, command in commands.items()}
    seconds: dict[str, list[float]] = {tool: [] for tool in programs}
    for program in programs.values():
        answer(program, "ready")
    for _ in range(TURNS):
        for tool in random.sample(list(programs), len(programs)):
            seconds[tool].append(take_turn(programs[tool], STEPS[loop] // TURNS))
    for program in programs.values():
        program.communicate()
    return seconds


def recording_size(folder: Path) -> float:
    return statistics.median(sum(file.stat().st_size for file in run.iterdir()) for run in folder.glob("*/"))


def timed(loop: str, rounds: int, peer_rounds: int, beside: str | None, card: bool, folder: str) -> None:
    tools = dict((ON_CARD if card else ON_GPU) if loop in ("gpu", "transformer") else ON_CPU)
    whyooms = {"whyoom": "whyoom", **({"the other whyoom": beside} if beside else {})}
    options = tools["whyoom"][1:]
    for tool, command in whyooms.items():
        tools[tool] = [command, *options, "--output", f"{loop} {tool}"]
    if beside and tools["plain"] is UNRECORDED:
        tools["the other plain"] = [beside, *UNRECORDED[1:]]
    always = {tool: command for tool, command in tools.items() if tool not in PEERS}
    wholes: dict[str, list[float]] = {tool: [] for tool in tools}
    turns: dict[str, list[float]] = {tool: [] for tool in tools}
    for number in range(rounds):
        chosen = tools if number < peer_rounds else always
        seconds = play_round(loop, chosen, folder)
        for tool in chosen:
            wholes[tool].append(sum(seconds[tool]) / sum(seconds["plain"]))
            turns[tool] += [own / plain for own, plain in zip(seconds[tool], seconds["plain"], strict=True)]
    for tool, values in list(wholes.items())[1:]:
        if values:
            whole = f"{statistics.median(values):.3f}x ({min(values):.3f} to {max(values):.3f})"
            print(
                f"{loop:5} {tool:16} {whole}, median turn {statistics.median(turns[tool]):.3f}x", flush=True
            )
    for tool in whyooms:
        print(f"{loop:5} {tool:16} records {recording_size(Path(folder, f'{loop} {tool}')):,.0f} bytes")


def instructions_a_step(loop: str, prefix: list[str], folder: str) -> float:
    callgrind = ["valgrind", "--tool=callgrind", "--instr-atstart=no", "--callgrind-out-file=counts.%p"]
    program = start([*prefix, *callgrind, *PYTHON, "loop.py", loop, "none"], folder)
    pid, steps = answer(program, "ready"), COUNTED_STEPS[loop]
    for counting in ("on", "off"):
        take_turn(program, steps)
        subprocess.run(["vgdb", f"--pid={pid}", "instrumentation", counting], check=True, capture_output=True)
    program.communicate()
    return int(re.findall(r"^totals: (\d+)", Path(folder, f"counts.{pid}").read_text(), re.M)[0]) / steps


def counted(loop: str, beside: str | None, folder: str) -> None:
    plain, again, watched = (
        instructions_a_step(loop, prefix, folder) for prefix in ([], [], ["whyoom", "run", "--"])
    )
    ratios = f"plain again {again / plain:.4f}x, whyoom {watched / plain:.4f}x"
    if beside:
        ratios += (
            f", the other whyoom {instructions_a_step(loop, [beside, 'run', '--'], folder) / plain:.4f}x"
        )
    print(f"{loop:5} {plain:,.0f} instructions a step: {ratios}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="*", help=" ".join(STEPS))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--peer-rounds", type=int, default=1, help="how many of the rounds include other tools"
    )
    parser.add_argument("--instructions", action="store_true")
    parser.add_argument("--steps", type=int, help=f"in place of each loop's own; at least {TURNS}")
    parser.add_argument("--card", action="store_true", help="run `gpu` and `transformer` on a real GPU")
    parser.add_argument("--beside", metavar="WHYOOM", help="the full path of another `whyoom` command")
    arguments = parser.parse_args()
    known = list(COUNTED_STEPS if arguments.instructions else STEPS)
    if not set(arguments.loops) <= set(known):
        parser.error(f"choose from: {' '.join(known)}")
    if arguments.steps:
        STEPS.update(dict.fromkeys(STEPS, max(arguments.steps, TURNS)))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "loop.py").write_text(PROGRAM)
        for loop in arguments.loops or known:
            if arguments.instructions:
                counted(loop, arguments.beside, folder)
            else:
                timed(loop, arguments.rounds, arguments.peer_rounds, arguments.beside, arguments.card, folder)


if __name__ == "__main__":
    main()
