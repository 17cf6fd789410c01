"""Checks whyoom on a real NVIDIA card that nothing else uses: `make gpu-check`. It needs no network.

It compares real with simulated peaks for a CNN, an RNN and a transformer, runs the tests that are marked
`card`, and runs the cases about tensors. It exits 1 if anything disagrees, or was not reached in time.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parent.parent
BIN = Path(sys.executable).parent
# Batches that fit a card of 8 GiB.
BATCHES = {"resnet-50": 32, "lstm": 64, "gpt-2": 1}
# cuDNN's workspaces are modelled, not measured. Beyond this the model would mislead.
TOLERANCE = 0.10
MIB = 1 << 20
MARKS = {True: "ok", False: "WRONG", None: "n/a"}
# Programs that run side by side each get this much of the card.
ROOM = 6 << 30

DESCRIBE = """
import json, torch
card = torch.cuda.get_device_properties(0)
print(json.dumps([card.name, card.total_memory, torch.__version__]))
"""
# Gives a case the small card that it was written for.
LIMITED = """
import runpy, torch
torch.cuda.set_per_process_memory_fraction(min(1.0, {limit} / torch.cuda.mem_get_info()[1]))
runpy.run_path("train.py", run_name="__main__")
"""


class Checks:
    """Each check returns pairs of whether something was right (None if it cannot run), and what was seen."""

    def __init__(self, minutes, stand_in, keep):
        self.deadline = time.monotonic() + 60 * minutes
        self.card = ["--simulate-gpu", stand_in] if stand_in else []
        self.keep = keep
        self.wrong = 0

    def call(self, command, folder, **variables):
        # At the deadline, `timeout` ends the whole process group.
        left = self.deadline - time.monotonic()
        if left < 1:
            raise TimeoutError
        done = subprocess.run(
            ["timeout", "--signal=KILL", f"{left:.0f}", *map(str, command)],
            cwd=folder,
            env={**os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", **variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if time.monotonic() > self.deadline - 1:
            raise TimeoutError
        return done

    def run(self, name, arguments, files=None):
        """The output and the report of `whyoom run`, in a new folder that holds `files`."""
        with tempfile.TemporaryDirectory() as folder:
            for file, text in (files or {}).items():
                Path(folder, file).write_text(text)
            done = self.call([BIN / "whyoom", "run", "--json", "report.json", *arguments], folder)
            if self.keep:
                Path(folder, "output.txt").write_text(done.stdout + done.stderr)
                shutil.copytree(folder, self.keep / name, dirs_exist_ok=True)
            report = Path(folder, "report.json")
            return done, json.loads(report.read_text()) if report.exists() else None

    def describe(self):
        """The card's name, its size and torch's version."""
        done, _ = self.run("card", [*self.card, "card.py"], {"card.py": DESCRIBE})
        if done.returncode:
            sys.exit("gpu-check needs a real NVIDIA card and its driver, and torch finds none here")
        return json.loads(done.stdout)

    def twin(self, name, size):
        """The card's name if the simulator knows it, and otherwise its size."""
        done, _ = self.run("twin", ["--simulate-gpu", name, "empty.py"], {"empty.py": ""})
        return name if done.returncode == 0 else str(size)

    def peaks(self, model, twin):
        workload = [ROOT / "scripts" / "workloads.py", model, BATCHES[model]]
        cards = {model: self.card, f"{model}-twin": ["--simulate-gpu", twin]}
        runs = [self.run(name, [*card, *workload]) for name, card in cards.items()]
        if failed := [done.stderr for done, _ in runs if done.returncode]:
            return [(False, f"it failed\n{failed[0]}")]
        real, simulated = (json.loads(done.stdout.splitlines()[-1])["allocated"] for done, _ in runs)
        recorded = max((each["peak"] for each in runs[0][1]["memories"] if "cuda" in each["name"]), default=0)
        error = simulated / real - 1
        figures = f"card {real / MIB:.0f} MiB, twin {simulated / MIB:.0f} MiB ({error:+.1%})"
        return [
            (abs(error) <= TOLERANCE, figures),
            (recorded == real, f"whyoom recorded {recorded} bytes of PyTorch's {real}"),
        ]

    def tests(self):
        command = [sys.executable, "-m", "pytest", "-q", "-m", "card", "tests/test_hardware.py"]
        if self.keep:
            # pytest empties the folder that it is given, so that must be a new one.
            command += ["--basetemp", tempfile.mkdtemp(prefix="tests-", dir=self.keep)]
        done = self.call(command, ROOT, WHYOOM_TEST_REAL_GPU="" if self.card else "1")
        return [(not done.returncode, done.stdout if done.returncode else done.stdout.splitlines()[-1])]

    def case(self, script, expect):
        files, card = {"train.py": script.read_text()}, self.card
        causes = [expect["cause"], *expect.get("also", [])] if script.stem == "bad" else ["healthy"]
        if (size := expect.get("gpu")) and not expect.get("whole_card"):
            limit = int(size[:-3]) * {"MiB": MIB, "GiB": MIB << 10}[size[-3:]]
            files["limited.py"] = LIMITED.format(limit=limit)
            # The limit is real, and naming it is no mistake.
            causes += ["crowded-out"] if script.stem == "bad" else []
        entry = "limited.py" if "limited.py" in files else "train.py"
        done, report = self.run(f"{script.parent.name}-{script.stem}", [*card, entry], files)
        # A machine with a card may have an older torch than the project's.
        if refusal := re.search("Unrecognized (key|CachingAllocator option).*", done.stderr):
            return [(None, f"this torch cannot run it: {refusal[0]}")]
        if not report:
            return [(False, f"no report\n{done.stderr}")]
        first = next(iter(report["findings"]), None)
        found = first["cause"] if first else report["verdict"]
        # The cases beside it fill the card too, and it is right to say so.
        if not (first or expect.get("whole_card")) and {gap["kind"] for gap in report["gaps"]} == {
            "card-grows"
        }:
            found = "healthy"
        is_right = found in causes
        if first and is_right and found != "crowded-out":
            blamed = first["blame"] and files["train.py"].splitlines()[first["blame"]["line"] - 1 :][:1]
            is_right = bool(blamed) and blamed[0].strip() in expect["lines"]
            is_right &= expect.get("says", "") in first["summary"]
            is_right &= not (expect.get("no_setting") and first["settings"])
        return [(is_right, found if is_right else f"{found}\n{done.stderr}")]

    def perform(self, checks, jobs):
        def attempt(name):
            try:
                return checks[name]()
            except TimeoutError:
                return [(False, "there was no time for it; name it, or give more --minutes")]

        with ThreadPoolExecutor(jobs) as pool:
            for name, results in zip(checks, pool.map(attempt, checks), strict=True):
                for is_right, text in results:
                    print(f"{MARKS[is_right]:5} {name}: {text}", flush=True)
                    self.wrong += is_right is False


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"cases, models ({', '.join(BATCHES)}) or `tests`")
    parser.add_argument("--minutes", type=float, default=7.5, help="stop after this long")
    parser.add_argument("--stand-in", metavar="CARD", help="try this script out on a simulated card")
    parser.add_argument("--keep", metavar="DIR", help="keep each run's output and recording there")
    arguments = parser.parse_args()
    checks = Checks(arguments.minutes, arguments.stand_in, arguments.keep and Path(arguments.keep).resolve())
    name, size, version = checks.describe()
    twin = checks.twin(name, size)
    print(f"{'A simulated ' * bool(checks.card)}{name}, torch {version}, against --simulate-gpu '{twin}'")

    alone, together = (
        {"tests": checks.tests},
        {model: partial(checks.peaks, model, twin) for model in BATCHES},
    )
    expects = {
        path.parent: tomllib.loads(path.read_text()) for path in ROOT.glob("tests/cases/*/expect.toml")
    }
    # Those that only a card can run come first.
    for folder in sorted(expects, key=lambda folder: ("cuda" not in expects[folder]["needs"], folder)):
        expect = expects[folder]
        for script in sorted(folder.glob("*.py")) if expect["memory"] == "device" else []:
            stage = alone if expect.get("whole_card") else together
            stage[f"{folder.name}/{script.name}"] = partial(checks.case, script, expect)
    if unknown := set(arguments.names) - {key.split("/")[0] for key in [*alone, *together]}:
        parser.error(f"there is no check {', '.join(sorted(unknown))}")
    jobs = max(1, min(len(os.sched_getaffinity(0)) * 3 // 4, size // ROOM))
    for stage, at_once in [(alone, 1), (together, jobs)]:
        chosen = [key for key in stage if not arguments.names or key.split("/")[0] in arguments.names]
        checks.perform({key: stage[key] for key in chosen}, at_once)
    return int(checks.wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
