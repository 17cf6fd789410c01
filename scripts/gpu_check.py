"""Checks whyoom on a real NVIDIA card: `make gpu-check`.

It compares real with simulated peaks for a CNN, an RNN and a transformer, and then runs the cases
about tensors on the card. It exits 1 if anything disagrees.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import tomllib
import torch

ROOT = Path(__file__).resolve().parent.parent
# Batches that fit a card of 8 GiB.
BATCHES = {"resnet-50": 32, "lstm": 64, "gpt-2": 1}
# cuDNN's workspaces are modelled, not measured. Beyond this the model would mislead.
TOLERANCE = 0.10
MIB = 1 << 20

# Gives a case the small card that it was written for.
LIMITED = """
import runpy, torch
torch.cuda.set_per_process_memory_fraction(min(1.0, {limit} / torch.cuda.mem_get_info()[1]))
runpy.run_path("train.py", run_name="__main__")
"""


def run(arguments, files=None):
    """The output and the report of `whyoom run`, in a new folder that holds `files`."""
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (files or {}).items():
            Path(folder, name).write_text(text)
        command = ["whyoom", "run", "--json", "report.json", *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        report = Path(folder, "report.json")
        return done, json.loads(report.read_text()) if report.exists() else None


def peaks(model, *options):
    """PyTorch's own figure, and whyoom's."""
    done, report = run([*options, ROOT / "scripts" / "workloads.py", model, BATCHES[model]])
    if done.returncode:
        sys.exit(done.stderr)
    recorded = max(memory["peak"] for memory in report["memories"] if memory["name"].startswith("cuda"))
    return json.loads(done.stdout.splitlines()[-1])["allocated"], recorded


def simulated_twin(card):
    """The card's name if the simulator knows it, and otherwise its size."""
    done, _ = run(["--simulate-gpu", card.name, "empty.py"], {"empty.py": ""})
    return card.name if done.returncode == 0 else str(card.total_memory)


def compare_peaks(card):
    twin = simulated_twin(card)
    print(f"{card.name}, torch {torch.__version__}, against --simulate-gpu '{twin}'")
    for model in BATCHES:
        (real, recorded), (simulated, _) = peaks(model), peaks(model, "--simulate-gpu", twin)
        error = simulated / real - 1
        figures = f"real {real / MIB:.0f} MiB, simulated {simulated / MIB:.0f} MiB ({error:+.1%})"
        yield abs(error) <= TOLERANCE, f"{model}: {figures}"
        yield recorded == real, f"{model}: whyoom recorded {recorded} bytes of PyTorch's {real}"


def check_cases(names):
    for path in sorted(ROOT.glob("tests/cases/*/expect.toml")):
        expect = tomllib.loads(path.read_text())
        if expect["memory"] != "device" or (names and path.parent.name not in names):
            continue
        for script in sorted(path.parent.glob("*.py")):
            files = {"train.py": script.read_text()}
            causes = [expect["cause"], *expect.get("also", [])] if script.stem == "bad" else ["healthy"]
            if size := expect.get("gpu"):
                files["limited.py"] = LIMITED.format(
                    limit=int(size[:-3]) * {"MiB": MIB, "GiB": MIB << 10}[size[-3:]]
                )
                # The limit is real, and naming it is no mistake.
                causes += ["crowded-out"] if script.stem == "bad" else []
            _, report = run(["limited.py" if size else "train.py"], files)
            found = report and (report["findings"][0]["cause"] if report["findings"] else report["verdict"])
            yield found in causes, f"{script.parent.name}/{script.name}: {found or 'no report'}"


def main():
    if not torch.cuda.is_available():
        sys.exit("gpu-check needs a real NVIDIA card and its driver, and torch finds none here")
    wrong = 0
    for checks in (compare_peaks(torch.cuda.get_device_properties(0)), check_cases(sys.argv[1:])):
        for right, text in checks:
            print(f"{'ok' if right else 'WRONG':5} {text}", flush=True)
            wrong += not right
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
