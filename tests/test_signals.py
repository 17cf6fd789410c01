"""Signals and the terminal reach the program as if whyoom were not there."""

import json
import os
import pty
import select
import signal
import subprocess
import time
from pathlib import Path

import pytest
from live import PATIENCE, wait_until


def kill_by_name(pid, number):
    """What `pkill -f train.py` does, among this process and its children."""
    for each in [pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]:
        if b"train.py" in Path(f"/proc/{each}/cmdline").read_bytes():
            os.kill(int(each), number)


@pytest.mark.parametrize("send", [os.kill, os.killpg, kill_by_name])
def test_signals_reach_the_program_once(shop, send):
    shop.write(
        "train.py",
        """
        import signal

        wanted = {signal.SIGUSR1, signal.SIGURG, signal.SIGRTMAX, signal.SIGTERM}
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        print("ready", flush=True)
        while (got := signal.sigwait(wanted)) != signal.SIGTERM:
            print(got.name, flush=True)
        raise SystemExit(42)
        """,
    )
    options = {"cwd": shop.folder, "env": shop.env, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["whyoom", "run", "train.py"], start_new_session=True, **options) as run:
        assert run.stdout.readline() == "ready\n"
        for number in (signal.SIGUSR1, signal.SIGURG, signal.SIGRTMAX):
            send(run.pid, number)
            assert run.stdout.readline() == f"{number.name}\n"
        with pytest.raises(subprocess.TimeoutExpired):
            run.wait(0.5)
        send(run.pid, signal.SIGTERM)
        assert (run.stdout.read(), run.wait()) == ("", 42)


@pytest.mark.parametrize("options", [[], ["--simulate-gpu", "1GiB"], ["--verify"]])
def test_a_parent_that_ignores_sigchld_loses_nothing(shop, options):
    shop.write("train.py", "import signal; print(signal.getsignal(signal.SIGCHLD).name); raise SystemExit(7)")
    ignoring = ["bash", "-c", "trap '' CHLD; exec \"$@\"", "-"]
    done = shop.call(*ignoring, "whyoom", "run", "--json", "report.json", *options, "train.py")
    assert (done.returncode, done.stdout) == (7, "SIG_IGN\n"), done.stderr
    assert json.loads((shop.folder / "report.json").read_text())["ended"]["how"] == "exit"


def test_a_signal_to_its_parent_does_not_come_back(shop):
    shop.write("train.py", "import os, time; os.kill(os.getppid(), 10); time.sleep(1); print('served')")
    done = shop.call("bash", "-c", "trap 'echo told' USR1; whyoom run train.py; echo $?")
    assert done.stdout == "served\ntold\n0\n"


def test_a_warning_after_the_end_costs_neither_status_nor_report(shop):
    # The marker stands for a census that is about to start, which the report waits for.
    shop.write(
        "train.py",
        """
        import os, signal

        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        open(os.environ["WHYOOM_RECORDING"] + "/late.pending", "w").close()
        print("ready", flush=True)
        """,
    )
    command = ["whyoom", "run", "--json", "report.json", "train.py"]
    options = {"cwd": shop.folder, "env": shop.env, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, **options) as run:
        run.stdout.readline()
        wait_until(lambda: os.killpg(run.pid, signal.SIGUSR1) or run.poll() is not None)
    assert run.returncode == 0 and (shop.folder / "report.json").exists()


class Shell:
    """An interactive shell on a terminal of its own."""

    def __init__(self, shop):
        self.terminal, theirs = pty.openpty()
        # Tests that a script runs in the background inherit an ignored SIGINT.
        shell = ["env", "--default-signal=INT", "bash", "--norc", "--noediting", "+o", "history", "-i"]
        command = ["setsid", "--ctty", *shell]
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        self.process = subprocess.Popen(command, cwd=shop.folder, env=shop.env, **streams)
        os.close(theirs)
        self.shown = ""

    def answers(self, keys, words):
        """Types the keys, waits for the words, and returns what was shown before them."""
        os.write(self.terminal, keys.encode())
        deadline = time.monotonic() + PATIENCE
        while words not in self.shown:
            assert select.select([self.terminal], [], [], max(0, deadline - time.monotonic()))[0], self.shown
            self.shown += os.read(self.terminal, 4096).decode(errors="replace")
        before, _, self.shown = self.shown.partition(words)
        return before


@pytest.fixture
def shell(shop):
    shell = Shell(shop)
    yield shell
    os.close(shell.terminal)
    shell.process.wait(PATIENCE)


def test_a_program_that_makes_its_own_process_group_keeps_the_terminal(shop, shell):
    shop.write(
        "train.py",
        """
        import os

        os.setpgrp()
        try:
            while True:
                print("heard", input().upper(), flush=True)
        except KeyboardInterrupt:
            raise SystemExit(7)
        """,
    )
    shell.answers("set -o pipefail\nwhyoom run train.py | cat\none\n", "heard ONE")
    shell.answers("\x1a", "Stopped")
    shell.answers("fg\ntwo\n", "heard TWO")
    shell.answers("\x03", "inconclusive")
    shell.answers("echo status $?\n", "status 7")


def test_ctrl_z_and_ctrl_c_reach_such_a_program_that_never_reads(shop, shell):
    shop.write(
        "train.py",
        """
        import os, time

        os.setpgrp()
        time.sleep(1.5)
        print("pid", os.getpid(), "runs", flush=True)
        time.sleep(600)
        """,
    )
    shell.answers("whyoom run train.py | cat\n", "pid ")
    pid = shell.answers("", " runs")
    shell.answers("\x1a", "Stopped")
    wait_until(lambda: "T (stopped)" in Path(f"/proc/{pid}/status").read_text())
    shell.answers("fg\n", "train.py")
    wait_until(lambda: "S (sleeping)" in Path(f"/proc/{pid}/status").read_text())
    shell.answers("\x03", "KeyboardInterrupt")
