"""Installs the wheel, the sdist and the git checkout into fresh environments, and runs the main job in each.

Usage: packaging_check.py DIST [wheel|sdist|git]... Each environment borrows this interpreter's torch.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import venv
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def check(requirement: str, folder: Path) -> None:
    venv.create(folder / "env", with_pip=True)
    subprocess.run([folder / "env/bin/pip", "install", "--quiet", requirement], cwd=folder, check=True)
    torch = find_spec("torch")
    assert torch and torch.origin, "torch is not installed"
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "torch.pth").write_text(str(Path(torch.origin).parent.parent))
    shutil.copy(ROOT / "examples" / "evaluate.py", folder)
    for memory, flags in [("cpu", []), ("cuda:0", ["--simulate-gpu", "1GiB"])]:
        command = [folder / "env/bin/whyoom", "run", "--json", "report.json", *flags, "evaluate.py"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        finding = json.loads((folder / "report.json").read_text())["findings"][0]
        found = (finding["cause"], finding["memory"], finding["blame"]["line"])
        assert found == ("retained", memory, 19), finding


if __name__ == "__main__":
    dist = Path(sys.argv[1]).resolve()
    ways = {"wheel": "*manylinux*.whl", "sdist": "*.tar.gz", "git": None}
    for way in sys.argv[2:] or ways:
        pattern = ways[way]
        with tempfile.TemporaryDirectory() as name:
            check(str(next(dist.glob(pattern))) if pattern else f"git+file://{ROOT}", Path(name))
        print(f"{way}: diagnosed on the CPU and on the simulated GPU")
