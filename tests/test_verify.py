"""`whyoom run --verify`."""

import difflib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

# It keeps a view of 1 MiB each step, and would have nothing left to do if it found its own last checkpoint.
RESUMING = """
    import os
    import torch

    torch.manual_seed(0)
    {sabotage}
    model = torch.nn.Linear(4, 1)
    start = torch.load("last.pt")["step"] if os.path.exists("last.pt") else 0
    corners = []
    for step in range(start, 70):
        image = torch.rand(512, 512)
        corners.append(image[0, :4])
        loss = model(image[0, :4]).square().sum()
        loss.backward()
        torch.save(dict(step=step + 1), "last.pt")
"""


def verify(shop, sabotage=""):
    done = shop.diagnose(RESUMING.format(sabotage=sabotage), "--verify")
    assert done.returncode == 0, done.stderr
    assert not (shop.folder / "last.pt").exists()
    assert "clone()" not in (shop.folder / "train.py").read_text()
    return done, done.report["findings"][0]["verification"]


@pytest.mark.versions
def test_a_patch_is_proved_and_git_applies_it(shop):
    done, verification = verify(shop)
    assert (verification["result"], verification["losses"], verification["steps"]) == ("fixed", "same", 70)
    assert round(verification["before"]["bytes_per_step"] / 2**20, 2) == 1
    assert verification["after"]["bytes_per_step"] < 100
    assert verification["after"]["peak"] < 4 * 2**20 < 64 * 2**20 < verification["before"]["peak"]
    assert not list(shop.folder.glob(".whyoom/*/losses*"))

    (command,) = [line for line in done.stderr.splitlines() if line.startswith("  git apply ")]
    assert shop.call("sh", "-c", command).returncode == 0
    assert "corners.append(image[0, :4].clone())" in (shop.folder / "train.py").read_text()


def test_a_wrong_patch_is_rejected_though_the_script_resumes(shop):
    done, verification = verify(shop, "torch.Tensor.clone = lambda tensor: tensor")
    assert verification["result"] == "no-effect"
    assert verification["after"] == verification["before"]
    assert done.report["patch"] is None and "git apply" not in done.stderr


def test_a_patch_that_breaks_the_program_is_no_cure(shop):
    done, verification = verify(shop, "torch.Tensor.clone = None")
    assert verification["result"] == "broke"
    assert "TypeError at train.py:11" in verification["summary"]
    assert done.report["patch"] is None


@pytest.mark.slow
def test_the_users_own_patch_is_proved_in_the_files_encoding(shop):
    lines = [
        b"# coding: latin-1\n",
        b"import torch\n",
        b"kept = []\n",
        b"for step in range(70):\n",
        b"    kept.append(torch.rand(512, 512))  # caf\xe9\n",
        b"print(len(kept))\n",
    ]
    mended = [line.replace(b"512))", b"512).sum().item())") for line in lines]
    diff = difflib.diff_bytes(difflib.unified_diff, lines, mended, b"a/train.py", b"b/train.py")
    (shop.folder / "train.py").write_bytes(b"".join(lines))
    (shop.folder / "my.diff").write_bytes(b"".join(diff))

    done = shop.call("whyoom", "run", "--verify", "--patch", "my.diff", "--json", "report.json", "train.py")
    report = json.loads((shop.folder / "report.json").read_text())
    assert report["findings"][0]["verification"]["result"] == "fixed", done.stderr
    (command,) = [line for line in done.stderr.splitlines() if line.startswith("  git apply ")]
    assert shop.call("sh", "-c", command).returncode == 0
    assert (shop.folder / "train.py").read_bytes() == b"".join(mended)


@pytest.mark.parametrize(
    "diff", [None, "", "not a diff\n", "--- a/train.py\n+++ b/train.py\n@@ -1 +1 @@\n-other()\n+pass\n"]
)
def test_a_patch_that_cannot_be_used_is_refused_before_the_program_runs(shop, diff):
    (shop.folder / "train.py").write_text("print('ran')\n")
    if diff is not None:
        (shop.folder / "my.diff").write_text(diff)
    done = shop.call("whyoom", "run", "--verify", "--patch", "my.diff", "train.py")
    assert (done.returncode, done.stdout) == (125, "") and "my.diff" in done.stderr


def test_an_interrupted_rerun_leaves_nothing_behind(shop, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("temporary")
    stubborn = """
        import signal, subprocess, time
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        open("result.txt", "w").write("overwritten")
        print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
        time.sleep(600)
    """
    shop.write("train.py", stubborn)
    whyoom = subprocess.Popen(
        ["whyoom", "isolate", "--for", "10m", "train.py"],
        cwd=shop.folder,
        env={**shop.env, "TMPDIR": str(temporary)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (stray := "".join(path.read_text() for path in temporary.glob("*/output")).strip()):
        assert whyoom.poll() is None
        time.sleep(0.05)
    os.killpg(whyoom.pid, signal.SIGINT)
    assert whyoom.wait(timeout=300) == -signal.SIGINT
    assert not Path("/proc", str(int(stray))).exists()
    assert not list(temporary.iterdir())
    assert [path.name for path in shop.folder.iterdir()] == ["train.py"]


def test_a_patch_that_changes_the_losses_is_not_offered_as_wholly_proved(shop):
    program = """
        import torch

        torch.manual_seed(0)
        cell, state = torch.nn.RNNCell(8, 8), torch.zeros(65536, 8)
        for step in range(24):
            state = cell(torch.ones(65536, 8), state)
            loss = state.mean() + sum(weight.grad.sum() for weight in cell.parameters() if step)
            loss.backward(retain_graph=True)
    """
    done = shop.diagnose(program, "--verify")
    assert done.report["findings"][0]["verification"]["losses"] == "changed"
    assert "only the memory is proved: the losses changed" in done.stderr


def test_a_patch_that_changes_a_printed_result_shows_both_lines_and_no_report_keeps_them(shop):
    program = """
        import io, os, sys, time, torch
        sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8", line_buffering=True)
        kept = []
        for step in range(24):
            kept.append(torch.full((1 << 20,), float(step)))
        os.environ.clear()

        class Log:
            def __del__(self):
                print("the log is closed", file=sys.stderr)

        log = Log()
        print(f"mean {sum(each.mean() for each in kept) / len(kept):.3f}, time {time.time()}")
    """
    old, new = "kept.append(torch.full((1 << 20,), float(step)))", "kept = [torch.full((1 << 20,), 23.0)]"
    (shop.folder / "my.diff").write_text(
        f"--- a/train.py\n+++ b/train.py\n@@ -6 +6 @@\n-    {old}\n+    {new}\n"
    )
    done = shop.diagnose(program, "--verify", "--patch", "my.diff")
    verification = done.report["findings"][0]["verification"]
    assert (verification["result"], verification["printed"]) == ("fixed", "changed")
    assert "only the memory is proved: the output changed" in done.stderr
    assert "the log is closed\n" in done.stderr
    assert "without it: mean 11.500" in done.stderr
    assert "with it:    mean 23.000" in done.stderr
    assert not [path for path in shop.folder.rglob("*") if path.is_file() and b"11.500" in path.read_bytes()]


def test_batches_that_were_never_read_are_measured_though_they_are_not_resident(shop):
    program = """
        import torch

        loader = torch.utils.data.DataLoader([(torch.ones(8), torch.ones(256, 1024))] * 48, num_workers=1)
        model, kept = torch.nn.Linear(8, 1), []
        for x, picture in loader:
            model(x).sum().backward()
            kept.append(picture)
        print(kept[-1].shape)
        """
    (finding,) = shop.diagnose(program, "--verify").report["findings"]
    assert (finding["holder"], finding["verification"]["result"]) == ("kept[*]", "fixed")
