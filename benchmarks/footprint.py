"""The recorder's other costs: census speed and pause, start-up, size, workers, and many ranks."""

import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MIB = 1 << 20
MEMORY = """
def memory(name, file="status"):
    return next(int(line.split()[1]) << 10 for line in open(f"/proc/self/{file}") if line.startswith(name))
"""


def run(folder: Path, program: str, watched: bool = True) -> list[float]:
    """Runs a program, and gives the numbers that it prints."""
    (folder / "train.py").write_text(MEMORY + program)
    shutil.rmtree(folder / ".whyoom", ignore_errors=True)
    command = ["whyoom", "run", "train.py"] if watched else [sys.executable, "train.py"]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=True)
    return [float(word) for word in done.stdout.split()]


def census(folder: Path) -> None:
    program = """
import gc, time, torch
gc.disable()
rows = [{"id": n + 1000, "name": f"row {n}", "score": n / 2, "tags": [n]} for n in range(1_700_000)]
model, longest = torch.nn.Linear(4, 4), 0
model(torch.ones(4))
for _ in range(2000):
    start = time.perf_counter()
    model(torch.ones(4))
    longest = max(longest, time.perf_counter() - start)
print(longest, memory("RssAnon"))
"""
    pause, resident = run(folder, program)
    found = json.loads(next(folder.glob(".whyoom/*/census-*")).read_text().splitlines()[1])["census"][
        "census"
    ]
    rate = found["objects"] / found["seconds"] / 1e6
    print(f"census: {found['objects']:,} objects at {rate:.1f} million a second")
    print(f"pause: {pause * 1e3:.0f} ms with {resident / (1 << 30):.2f} GiB resident")


def start_up(folder: Path) -> None:
    # Importing torch varies by more than whyoom adds, so the program times that, and it is taken off.
    program = """
import os, sys, time
start = time.perf_counter()
marks = []
def mark(event, details):
    if event == "import" and details[0] == "whyoom._native":
        marks.append(time.perf_counter())
sys.addaudithook(mark)
import torch
imported = (marks or [time.perf_counter()])[0] - start
model = torch.nn.Linear(4, 4)
start = time.perf_counter()
for _ in range(20_000):
    model(torch.ones(4))
print(imported + time.perf_counter() - start, flush=True)
os._exit(0)
"""

    def outside(watched: bool) -> float:
        start = time.perf_counter()
        (inside,) = run(folder, program, watched)
        return time.perf_counter() - start - inside

    print(f"start-up and report: {statistics.median(outside(True) - outside(False) for _ in range(3)):.2f} s")


def long_run(folder: Path) -> None:
    program = """
import torch
model = torch.nn.Linear(4, 4).requires_grad_(False)
for step in range(1_000_001):
    last = model(torch.ones(1 + step % 7, 4))
    if step in (100_000, 1_000_000):
        print(memory("RssAnon"))
"""
    early, late = run(folder, program)
    size = sum(path.stat().st_size for path in folder.glob(".whyoom/*/*"))
    print(f"a million steps: {size / 1e6:.2f} MB recorded")
    print(f"memory over the last 900,000 of them: {(late - early) / MIB:+.2f} MiB")


def worker(folder: Path) -> None:
    program = """
import torch
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 4000
    def __getitem__(self, index):
        return torch.rand(3, 32, 32), memory("Private_Dirty", "smaps_rollup") if index == 3999 else 0
for images, private in torch.utils.data.DataLoader(Data(), batch_size=8, num_workers=2):
    pass
print(int(private.max()))
"""
    added = run(folder, program)[0] - run(folder, program, False)[0]
    print(f"worker: {added / MIB:+.1f} MiB of private memory")


def ranks(folder: Path) -> None:
    program = """
import os, torch, torchvision
os.environ["RANK"] = "0"
model, kept = torchvision.models.resnet18(), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
for step in range(100):
    model(torch.rand(2, 3, 32, 32)).sum().backward()
    optimizer.step(), optimizer.zero_grad()
    kept.append(torch.ones(MIB // 4))
""".replace("MIB", str(MIB))
    run(folder, program)
    (recording,) = folder.glob(".whyoom/2*")
    for rank in range(1024):
        node = folder / "job" / f"node-{rank // 8}"
        node.mkdir(parents=True, exist_ok=True)
        for path in recording.iterdir():
            name, text = path.name, path.read_text()
            if name.startswith(("process-", "census-")):
                name = name.replace("-", f"-{rank}x", 1)
                text = text.replace('"rank":0', f'"rank":{rank}').replace(
                    '{"process":"', f'{{"process":"{rank}x'
                )
            (node / name).write_text(text)
    size = sum(path.stat().st_size for path in folder.glob("job/*/*"))
    start = time.perf_counter()
    report = subprocess.Popen(
        ["whyoom", "report", "job", "--json", "report.json"], cwd=folder, stdout=subprocess.DEVNULL
    )
    usage: resource.struct_rusage = os.wait4(report.pid, 0)[2]
    seconds = time.perf_counter() - start
    (finding,) = json.loads((folder / "report.json").read_text())["findings"]
    print(f"{len(finding['ranks'])} ranks of ResNet-18: {size / MIB:.0f} MiB recorded")
    print(f"merging them: {seconds:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    for measure in (census, start_up, long_run, worker, ranks):
        if measure.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as name:
                measure(Path(name))
