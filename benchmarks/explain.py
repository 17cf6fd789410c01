"""Times `whyoom explain` on snapshots of a million events, beside `pickle.load` merely reading them.

Usage: python benchmarks/explain.py [ROUNDS]
It needs a release build (`make build PROFILE=--release`) and Linux.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EVENTS = 1_000_000
WHYOOM = str(Path(sys.executable).with_name("whyoom"))

# A small transformer that keeps each step's output, trained until the history is full.
PROGRAM = f"""
import sys, torch

torch.cuda.memory._record_memory_history(max_entries={EVENTS}, stacks=sys.argv[1])
layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
model = torch.nn.TransformerEncoder(layer, 6).cuda()
optimizer = torch.optim.AdamW(model.parameters())
kept = []
# An allocation and its free are three events.
while torch.cuda.memory_stats()["allocation.all.allocated"] * 3 < {EVENTS} * 1.05:
    output = model(torch.randn(8, 64, 64, device="cuda"))
    output.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    kept.append(output.detach())
torch.cuda.memory._dump_snapshot("snapshot.pickle")
"""

# Leaves without freeing what it read, which would count against it.
LOAD = f"""
import os, pickle
snapshot = pickle.load(open("snapshot.pickle", "rb"))
os._exit(len(snapshot["device_traces"][0]) != {EVENTS})
"""


def measure(command, folder):
    """Seconds, CPU seconds and peak resident MiB of a whole process."""
    start = time.perf_counter()
    child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main(rounds):
    commands = {
        "pickle.load": [sys.executable, "-c", LOAD],
        "whyoom explain": [WHYOOM, "explain", "snapshot.pickle", "--json", "report.json"],
    }
    for stacks in ["python", "all"]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "train.py").write_text(PROGRAM)
            record = [WHYOOM, "run", "--simulate-gpu", "8GiB", "--allow-writes", "train.py", stacks]
            subprocess.run(record, cwd=folder, check=True, capture_output=True)
            results = [[measure(command, folder) for command in commands.values()] for _ in range(rounds)]
            summary = json.loads((folder / "report.json").read_text())["findings"][0]["summary"]
            print(f"stacks={stacks}, {(folder / 'snapshot.pickle').stat().st_size >> 20} MiB: {summary}")
            for title, samples in zip(commands, zip(*results, strict=True), strict=True):
                seconds, cpu, memory = zip(*samples, strict=True)
                wall = f"{statistics.median(seconds):5.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
                print(f"  {title:15} {wall}  {statistics.median(cpu):5.2f} s of CPU  {max(memory):5.0f} MiB")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 5)
