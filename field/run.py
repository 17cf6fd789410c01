"""Scores whyoom on public repositories, unmodified and with bugs planted: `make field`."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from repository import Bug, Repository

WHYOOM = Path(sys.executable).with_name("whyoom")
# A loop's first or last turn may go unseen.
STEPS_SLACK = 1


class Trials:
    """The runs of one repository. Each is in a fresh copy, and leaves its output under `logs`."""

    def __init__(self, repository: Repository, checkouts: Path, scratch: Path):
        self.repository, self.checkouts = repository, checkouts
        self.original, self.copy = scratch / "original", scratch / repository.name
        self.logs = checkouts / "logs" / repository.name
        self.logs.mkdir(parents=True, exist_ok=True)
        repository.export(checkouts, self.original)

    def reset(self) -> Path:
        shutil.rmtree(self.copy, ignore_errors=True)
        shutil.copytree(self.original, self.copy, symlinks=True)
        return self.copy / self.repository.folder

    def call(self, name: str, command: list) -> tuple[int, str]:
        done = self.repository.call(command, self.checkouts, self.copy)
        (self.logs / f"{name}.txt").write_text(done.stdout + done.stderr, encoding="utf-8")
        return done.returncode, done.stdout

    def watch(self, name: str, options: list[str], more: str = "") -> tuple[int, str, dict]:
        report, recordings = self.logs / f"{name}.json", self.logs / name
        report.unlink(missing_ok=True)
        shutil.rmtree(recordings, ignore_errors=True)
        command = [WHYOOM, "run", "--json", report, "--output", recordings, *options]
        status, output = self.call(name, [*command, "--", *self.repository.words(more)])
        if not report.exists():
            raise RuntimeError(f"there is no report; see {self.logs / name}.txt")
        return status, output, json.loads(report.read_text(encoding="utf-8"))

    def outcome(self, output: str) -> list:
        """What the program printed and saved, without what differs between any two runs."""
        repository = self.repository
        saved = [(self.copy / repository.folder / name).read_bytes() for name in repository.results]
        return [re.sub(repository.varies, "", output) if repository.varies else output, *saved]

    def unmodified(self) -> tuple[dict[str, bool], str]:
        self.reset()
        status, output = self.call("unwatched", self.repository.words())
        if status:
            raise RuntimeError(f"it fails without whyoom; see {self.logs / 'unwatched.txt'}")
        expected, right_steps = self.outcome(output), self.repository.steps
        if pattern := self.repository.printed_steps:
            right_steps = [*right_steps, *map(int, re.findall(pattern, output))]
        self.reset()
        status, output, report = self.watch("unmodified", [])
        steps = report["ended"]["step"] or 0
        marks = {
            "healthy": report["verdict"] == "healthy" and not report["findings"],
            "steps right": any(abs(steps - each) <= STEPS_SLACK for each in right_steps),
            "same output": status == 0 and self.outcome(output) == expected,
        }
        causes = [finding["cause"] for finding in report["findings"]]
        return marks, f"{report['verdict']} {causes or ''}, {steps} steps for {right_steps}"

    def planted(self, bug: Bug) -> tuple[dict[str, bool], str]:
        folder = self.reset()
        guilty = bug.plant(self.copy)
        status, _, report = self.watch(bug.name, ["--verify"], bug.arguments)
        if status:
            raise RuntimeError(f"the program fails with this bug; see {self.logs / bug.name}.txt")
        first = report["findings"][0] if report["findings"] else {}
        blame, holder = first.get("blame") or {"file": "", "line": 0}, first.get("holder") or ""
        proofs = [each["verification"] for each in report["findings"] if each["verification"]]
        proof = (first.get("verification") or {}).get("result")
        marks = {
            "cause right": first.get("cause") in bug.causes,
            "holder right": bool(first) and all(name in holder for name in bug.holder),
            "line right": ((folder / blame["file"]).resolve(), blame["line"]) in guilty,
        }
        marks |= {
            "all three right": all(marks.values()),
            "store observed": first.get("blame_basis") == "observed",
            "fix proved": proof == "fixed",
            "wrong patch": any(each["result"] in ("no-effect", "broke") for each in proofs)
            or bool(first.get("patch") and not marks["line right"]),
            "output changed": any(
                each["printed"] == "changed" and each["losses"] != "changed" for each in proofs
            ),
            "falsely healthy": report["verdict"] == "healthy",
        }
        found = (
            f"{first.get('cause')}, {holder or 'no holder'}, {blame['file']}:{blame['line']}, fix: {proof}"
        )
        return marks, found if first else report["verdict"]


def is_right(marks: dict[str, bool]) -> bool:
    return (
        marks["all three right"] and not marks["wrong patch"]
        if "wrong patch" in marks
        else all(marks.values())
    )


def try_repository(
    repository: Repository, wanted: list[str], checkouts: Path
) -> list[tuple[str, dict | None]]:
    """Each run's kind and marks. A run that could not be made has no marks, and counts as a miss."""
    names = ["unmodified", *(bug.name for bug in repository.bugs)]
    bugs, results = {bug.name: bug for bug in repository.bugs}, []
    kinds = {name: "planted" if name in bugs else "unmodified" for name in names}
    names = [name for name in names if not wanted or {repository.name, name, kinds[name]} & set(wanted)]
    with tempfile.TemporaryDirectory() as scratch:
        trials = None
        for name in names:
            try:
                trials = trials or Trials(repository, checkouts, Path(scratch).resolve())
                marks, text = trials.planted(bugs[name]) if name in bugs else trials.unmodified()
                text += "" if marks.get("same output", True) else ", other output"
                label = "ok" if is_right(marks) else "WRONG"
            except (RuntimeError, subprocess.CalledProcessError) as error:
                marks, text, label = None, str(error), "ERROR"
            print(f"{label:5} {repository.name}/{name}: {text}", flush=True)
            results.append((kinds[name], marks))
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path, help="the folder of clones and of their packages")
    parser.add_argument("names", nargs="*", help="only these repositories or bugs, `unmodified` or `planted`")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    checkouts, repositories = arguments.checkouts.resolve(), Repository.all()
    known = {each.name for repository in repositories for each in [repository, *repository.bugs]}
    if unknown := set(arguments.names) - known - {"unmodified", "planted"}:
        parser.error(f"field/repositories has no {', '.join(sorted(unknown))}")

    with ThreadPoolExecutor(arguments.jobs) as pool:
        each = pool.map(
            lambda repository: try_repository(repository, arguments.names, checkouts), repositories
        )
        results = [result for some in each for result in some]
    for kind, title in [("unmodified", "unmodified programs"), ("planted", "planted bugs")]:
        runs, counts = [marks for each, marks in results if each == kind], Counter()
        for marks in runs:
            counts.update({name: int(mark) for name, mark in (marks or {"could not run": True}).items()})
        if runs:
            print(
                f"\nof {len(runs)} {title}:",
                *(f"{count:4} {name}" for name, count in counts.items()),
                sep="\n",
            )
    return int(not all(marks and is_right(marks) for _, marks in results))


if __name__ == "__main__":
    sys.exit(main())
