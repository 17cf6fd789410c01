"""One public repository: its manifest, a copy of it with data, and the bugs that are planted in it."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import tomllib

HERE = Path(__file__).resolve().parent
# Ends each inserted line that may be blamed. It is removed before the program runs.
GUILTY = "  # guilty"


@dataclass
class Bug:
    name: str
    causes: list[str]
    holder: list[str]
    edits: list[dict]
    arguments: str = ""

    def plant(self, folder: Path) -> set[tuple[Path, int]]:
        """Inserts the bug's lines, and returns the guilty ones."""
        guilty = set()
        for name in {edit["file"] for edit in self.edits}:
            path = (folder / name).resolve()
            lines = path.read_text(encoding="utf-8").splitlines()
            inserts = [(edit["after"], edit["text"]) for edit in self.edits if edit["file"] == name]
            for after, text in sorted(inserts, reverse=True):
                lines[after:after] = text.splitlines()
            guilty |= {(path, number) for number, line in enumerate(lines, 1) if line.endswith(GUILTY)}
            path.write_text("".join(line.removesuffix(GUILTY) + "\n" for line in lines), encoding="utf-8")
        return guilty


@dataclass
class Repository:
    """docs/field.md describes the keys."""

    name: str
    url: str
    commit: str
    style: str
    command: str
    steps: list[int]
    paths: list[str] = field(default_factory=list)
    folder: str = "."
    printed_steps: str | None = None
    data: str | None = None
    launcher: str | None = None
    environment: dict[str, str] = field(default_factory=dict)
    older_packages: bool = False
    unseeded: bool = False
    varies: str | None = None
    results: list[str] = field(default_factory=list)
    bugs: list[Bug] = field(default_factory=list)

    @staticmethod
    def all() -> list["Repository"]:
        found = []
        for path in sorted(HERE.glob("repositories/*.toml")):
            keys = tomllib.loads(path.read_text(encoding="utf-8"))
            bugs = [Bug(**bug) for bug in keys.pop("bugs", [])]
            found.append(Repository(name=path.stem, bugs=bugs, **keys))
        return found

    def clone(self, checkouts: Path) -> Path:
        clone = checkouts / self.url.rpartition("/")[2]
        if not clone.exists():
            subprocess.run(["git", "clone", "--quiet", "--no-checkout", self.url, clone], check=True)
        return clone

    def export(self, checkouts: Path, root: Path) -> None:
        """Puts the pinned commit and its data in `root`. The clone is only read."""
        command = ["git", "-C", self.clone(checkouts), "archive", self.commit, *self.paths]
        root.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x", "-C", root], input=subprocess.check_output(command), check=True)
        if self.launcher:
            shutil.copy(HERE / "launchers" / self.launcher, root / self.folder)
        if self.data:
            module, _, function = self.data.rpartition(".")
            done = self.call([sys.executable, HERE / f"{module or 'data'}.py", function], checkouts, root)
            if done.returncode:
                raise RuntimeError(f"its data could not be made:\n{done.stderr}")

    def words(self, more: str = "") -> list[str]:
        return [sys.executable, *shlex.split(f"{self.command} {more}")]

    def call(self, command: list, checkouts: Path, root: Path) -> subprocess.CompletedProcess:
        path = [root, checkouts / "packages" / "site-packages"]
        if self.older_packages:
            path.insert(1, checkouts / "packages-older" / "site-packages")
        if self.unseeded:
            path.append(HERE / "seeded")
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "PYTHONHASHSEED": "0",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            "MPLBACKEND": "agg",
            **self.environment,
        }
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "errors": "replace"}
        return subprocess.run(command, cwd=root / self.folder, env=environment, **options)
