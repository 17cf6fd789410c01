"""Runs `whyoom run --verify` on the cases, and prints a row of docs/verify.md's table for each.

python benchmarks/verify.py [CASE...]
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CASES = Path(__file__).parent.parent / "tests" / "cases"


def rows(case: str) -> list[str]:
    expected = tomllib.loads((CASES / case / "expect.toml").read_text())
    card = ["--simulate-gpu", expected.get("gpu", "8GiB")] if "cuda" in expected.get("needs", []) else []
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(CASES / case, folder, dirs_exist_ok=True)
        command = ["whyoom", "run", "--verify", "--json", "report.json", *card, "bad.py"]
        subprocess.run(command, cwd=folder, capture_output=True)
        report = json.loads(Path(folder, "report.json").read_text())
        if report["patch"]:
            subprocess.run(["git", "apply"], input=report["patch"], text=True, cwd=folder, check=True)
    name = f"`{case}`{' (simulated GPU)' if card else ''}"
    tried = [finding["verification"] for finding in report["findings"] if finding["verification"]]
    return [f"| {name} | {each['result']} | {each['summary']} |" for each in tried] or [
        f"| {name} | nothing to try | {report['verdict']} |"
    ]


if __name__ == "__main__":
    for case in sys.argv[1:] or sorted(path.parent.name for path in CASES.glob("*/bad.py")):
        print(*rows(case), sep="\n", flush=True)
