"""The command line of `whyoom run`, and that the program does not notice it."""

import importlib.util
import json
import os
import pty
import shutil
import signal
import sys
from pathlib import Path

import pytest

LEAK = """
    import torch

    model, kept = torch.nn.Linear(8, 1024), []
    for step in range({steps}):
        kept.append(model(torch.ones(256, 8)).detach())
        {each}
    {end}
"""


def leak(steps=60, each="pass", end="pass"):
    return LEAK.format(steps=steps, each=each, end=end)


def test_the_program_sees_and_prints_what_it_would_have(shop):
    shop.write("site/sitecustomize.py", "import builtins; builtins.CUSTOMISED = True")
    shop.write(
        "work/train.py",
        """
        import random, signal, sys

        print("torch" in sys.modules, CUSTOMISED, __name__, __file__, sys.argv, sys.path, sys.stdin.read())
        import torch

        print(len(sys.meta_path), signal.pthread_sigmask(signal.SIG_BLOCK, []), sys.gettrace())
        torch.manual_seed(0), random.seed(0)
        model, kept = torch.nn.Sequential(torch.nn.Linear(8, 1024), torch.nn.Dropout()), []
        optimizer = torch.optim.Adam(model.parameters())
        for x in torch.utils.data.DataLoader(torch.randn(60 * 256, 8), batch_size=256, shuffle=True):
            kept.append(model(x))
            loss = kept[-1].square().mean()
            loss.backward(), optimizer.step(), optimizer.zero_grad()
            print(loss.item().hex(), random.random())
        model(torch.ones(3))
        """,
    )
    arguments = ["work/train.py", "--json", "-m", "--", "two words"]
    options = {"input": "piped", "env": {"PYTHONPATH": str(shop.folder / "site")}}
    plain = shop.call(sys.executable, *arguments, **options)
    watched = shop.whyoom("run", *arguments, **options)
    assert (watched.returncode, watched.stdout) == (plain.returncode, plain.stdout)
    assert "RuntimeError" in plain.stderr and watched.stderr.startswith(plain.stderr)
    assert "kept[*]" in watched.stderr


@pytest.mark.parametrize(
    ("end", "status", "how"),
    [
        ("raise SystemExit(7)", 7, "exit"),
        ("import os; os._exit(9)", 9, "exit"),
        ("raise ValueError", 1, "exception"),
        ("raise type('BadOptions', (Exception,), {'args': 3})", 1, "exception"),
        (
            "import signal as s; s.signal(2, s.default_int_handler); s.raise_signal(2)",
            -signal.SIGINT,
            "stopped",
        ),
    ],
)
def test_every_ending_gives_a_report_and_the_programs_status(shop, end, status, how):
    done = shop.diagnose(leak(end=end), "--strict")
    assert (done.returncode, done.report["ended"]) == (status, {"how": how, "step": 60})
    assert done.report["findings"][0]["holder"] == "kept[*]"
    assert done.report["findings"][0]["bytes_per_step"] == 256 * 1024 * 4


def test_steps_stops_cleanly_and_strict_and_report_agree(shop):
    program = leak(steps=10**6).replace(
        "import torch", "import atexit, torch; atexit.register(print, 'tidied')"
    )
    done = shop.diagnose(program, "--steps", "50", "--strict")
    assert (done.returncode, done.stdout) == (3, "tidied\n")
    assert done.report["ended"] == {"how": "stopped", "step": 50}
    assert "not seen whether this is released" in " ".join(done.report["findings"][0]["details"])
    assert shop.whyoom("report", "--json", "again.json").returncode == 0
    assert json.loads((shop.folder / "again.json").read_text()) == done.report
    recording = next((shop.folder / ".whyoom").glob("2*"))
    assert all(path.stat().st_mode & 0o077 == 0 for path in [recording, *recording.iterdir()])


@pytest.mark.parametrize(
    ("tidying", "status", "words"),
    [("open('missing/model.pt', 'w')", 1, "failed after"), ("time.sleep(600)", 0, "ended it by a signal")],
)
def test_a_stop_that_goes_wrong_is_told(shop, tidying, status, words):
    program = f"""
        import time, torch

        model = torch.nn.Linear(8, 8)
        try:
            while True:
                model(torch.ones(8)).sum().backward()
        finally:
            {tidying}
    """
    done = shop.diagnose(program, "--steps", "20")
    assert (done.returncode, done.report["ended"]["how"]) == (status, "stopped")
    assert any(words in note["message"] for note in done.report["notes"])


def test_history_dropped_after_a_backward_pass_was_not_used_by_it(shop):
    program = """
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(4, 4096), torch.nn.Tanh())
        for epoch in range(4):
            for _ in range(20):
                model(torch.ones(128, 4)).sum().backward()
            validation = 0
            for _ in range(30):
                validation += model(torch.ones(128, 4)).sum()
    """
    (finding,) = shop.diagnose(program).report["findings"]
    assert (finding["cause"], finding["holder"]) == ("graph", "validation")
    assert finding["bytes_per_step"] == pytest.approx(2 << 20, rel=0.1)
    assert "torch.no_grad()" in " ".join(finding["details"])


def test_history_that_waits_for_its_backward_pass_is_not_told_early(shop):
    program = """
        import time, torch

        model = torch.nn.Sequential(torch.nn.Linear(4, 4096), torch.nn.Tanh())
        for episode in range(8):
            rewards = []
            for _ in range(100):
                rewards.append(model(torch.ones(64, 4)).sum())
                time.sleep(0.15 * (episode == 0))
            torch.stack(rewards).sum().backward()
    """
    done = shop.diagnose(program)
    assert done.report["verdict"] == "healthy" and "while the program runs" not in done.stderr


def test_what_python_changes_in_whyoom_is_not_handed_on(shop):
    shop.env = {name: value for name, value in shop.env.items() if not name.startswith(("LC_", "LANG"))}
    show = ["sh", "-c", "echo ${LC_CTYPE-unset}; grep SigIgn /proc/self/status"]
    assert shop.whyoom("run", "--", *show).stdout == shop.call(*show).stdout


def test_a_long_run_is_told_once_and_ended_by_for(shop):
    program = """
        import time, torch

        model, total = torch.nn.Linear(1024, 1), 0
        while True:
            total = total + model(torch.ones(64, 1024)).sum()
            time.sleep(0.01)
    """
    done = shop.diagnose(program, "--for", "24s")
    assert (done.returncode, done.report["ended"]["how"]) == (0, "stopped")
    assert done.stderr.count("while the program runs") == 1


def test_steps_and_epochs_are_found(shop):
    program = """
        import torch
        from torch.utils.data import DataLoader

        samples = [torch.ones(4) * n for n in range(40)]
        model = torch.nn.Sequential(torch.nn.Linear(4, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 1))
        optimizer = torch.optim.Adam(model.parameters())
        for epoch in range(3):
            for x in DataLoader(samples, batch_size=4, shuffle=True):
                model(x).sum().backward()
                optimizer.step()
            with torch.no_grad():
                for x in samples[:7]:
                    model(x)
    """
    report = shop.diagnose(program).report
    loops = [(loop["kind"], loop["at"]["line"], loop["steps"], loop["epochs"]) for loop in report["loops"]]
    assert loops == [("training", 8, 30, 3), ("evaluation", 12, 21, 3)]
    parts = {part["name"]: part["bytes"] for part in report["memories"][0]["peak_parts"]}
    weights = 4 * (5 * 4096 + 4097)
    assert (
        parts["parameters"] == weights
        and parts["gradients"] >= weights
        and parts["optimizer state"] >= 2 * weights
    )


def test_modules_commands_and_programs_without_torch(shop):
    shop.write("tool/__main__.py", "import sys; print(sys.argv[1:], 'torch' in sys.modules)")
    module = shop.whyoom("run", "--strict", "-m", "tool", "--steps", "x")
    assert (module.returncode, module.stdout) == (4, "['--steps', 'x'] False\n")
    assert "no process was seen to import torch" in module.stderr
    assert shop.whyoom("run", "-mtool", "--steps", "x", "-mine").stdout == "['--steps', 'x', '-mine'] False\n"
    command = shop.whyoom("run", "--", "sh", "-c", "echo $0; exit 5", "name")
    assert (command.returncode, command.stdout) == (5, "name\n")


def test_a_terminal_stays_a_terminal(shop):
    shop.write(
        "train.py", "import sys; print('tty', sys.stdin.isatty(), sys.stdout.isatty(), sys.stderr.isatty())"
    )
    shown = {}
    for name, env in [("colour", {}), ("plain", {"NO_COLOR": "1"})]:
        ours, theirs = pty.openpty()
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs, "capture_output": False}
        shop.whyoom("run", "train.py", env={"TERM": "xterm", **env}, **streams)
        shown[name] = os.read(ours, 65536)
        os.close(ours), os.close(theirs)
    assert b"tty True True True" in shown["colour"]
    assert b"\x1b[" in shown["colour"] and b"\x1b[" not in shown["plain"]


def test_a_full_disk_is_said_as_such(shop):
    private = ("unshare", "--map-root-user", "--mount", "sh", "-c")
    mount = "mkdir -p disk && mount -t tmpfs -o size=1m tmpfs disk"
    if not shutil.which("unshare") or shop.call(*private, mount).returncode:
        pytest.skip("needs a mount namespace to put a small disk in")
    shop.write("train.py", leak(each="if step == 0: __import__('os').system('cat /dev/zero > disk/full')"))
    done = shop.call(*private, f"{mount} && whyoom run --output disk --json report.json train.py")
    report = json.loads((shop.folder / "report.json").read_text())
    assert (done.returncode, report["verdict"], report["ended"]["how"]) == (0, "inconclusive", "exit")
    assert "No space left on device" in report["summary"], done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["missing.py"], "cannot open the script missing.py"),
        (["sh", "job"], "put `--` before it"),
        (["--", "no-such-launcher"], "check that it is installed"),
        (["--output", "train.py/recordings", "train.py"], "name a folder that you may write to"),
        (["--json", "missing/report.json", "train.py"], "cannot write missing/report.json"),
        (["--for", "soon", "train.py"], "such as 90s"),
    ],
)
def test_what_cannot_start_says_why(shop, arguments, words):
    shop.write("train.py", "print('ran')")
    done = shop.whyoom("run", *arguments)
    assert (done.returncode, done.stdout) == (125, "")
    assert words in done.stderr


def test_only_the_latest_twenty_runs_are_kept(shop):
    for _ in range(22):
        shop.whyoom("run", "--", "true")
    assert len(list((shop.folder / ".whyoom").glob("2*"))) == 20
    assert (shop.folder / ".whyoom" / ".gitignore").read_text() == "*\n"


def test_report_opens_the_first_format(shop):
    fixture = Path(__file__).parent / "fixtures" / "recording-1" / "workers.tar.gz"
    shop.call("tar", "xzf", fixture, check=True)
    done = shop.whyoom("report", ".")
    assert done.returncode == 0 and 'records[*]["image"]' in done.stdout


def test_bash_completes_commands(shop):
    script = (
        "source <(whyoom completions bash); COMP_WORDS=(whyoom exp) COMP_CWORD=1; _whyoom whyoom exp whyoom"
    )
    assert shop.call("bash", "-c", script + '; echo "${COMPREPLY[@]}"').stdout == "explain\n"


def test_packages_that_lie_outside_site_packages_are_not_the_users_code(shop):
    shop.write("vendor/keeper.py", "kept = []\ndef keep(x):\n    kept.append(x)")
    shop.write("vendor/keeper-1.0.dist-info/RECORD", "keeper.py,,")
    (shop.folder / "vendor/torch").symlink_to(Path(importlib.util.find_spec("torch").origin).parent)
    program = """
        import keeper, torch
        model = torch.nn.Linear(4, 1 << 18)
        for _ in range(40):
            output = model(torch.ones(4))
            output.sum().backward()
            keeper.keep(output.detach())
    """
    report = shop.diagnose(program, env={"PYTHONPATH": str(shop.folder / "vendor")}).report
    assert [(loop["kind"], loop["steps"]) for loop in report["loops"]] == [("training", 40)]
    assert shop.line(report["findings"][0]["blame"]) == "keeper.keep(output.detach())"


@pytest.mark.parametrize("position", [0, 1])
def test_another_import_hook_may_ask_all_the_finders(shop, position):
    shop.write("torch/__init__.py", "")
    program = f"""
        import sys

        class Hook:
            def find_spec(self, name, path=None, target=None):
                specs = (it.find_spec(name, path, target) for it in sys.meta_path if it is not self)
                return next(filter(None, specs), None)

        sys.meta_path.insert({position}, Hook())
        import torch
        print("imported")
    """
    done = shop.diagnose(program)
    assert (done.returncode, done.stdout) == (0, "imported\n"), done.stderr
