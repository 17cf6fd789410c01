"""Whatever goes wrong, the program finishes with its own result, and whyoom says what it lost."""

import json
import os
import signal
import subprocess
import textwrap
import time

import pytest

pytestmark = pytest.mark.versions


def leak(before="", each="", after=""):
    """A program that leaks 1 MiB a step, with something else going on."""
    return "\n".join(
        [
            "import gc, os, sys, time, torch",
            textwrap.dedent(before),
            "model, kept = torch.nn.Linear(8, 1024), []",
            "for step in range(60):",
            "    kept.append(model(torch.ones(256, 8)).detach())",
            textwrap.indent(textwrap.dedent(each), "    "),
            textwrap.dedent(after),
            "print('finished', len(kept))",
        ]
    )


def missing(report):
    return " ".join(note["message"] for note in report["notes"] if note["kind"] == "missing")


def assert_unharmed_and_diagnosed(done):
    assert done.returncode == 0 and done.stdout.endswith("finished 60\n"), done.stderr
    assert "kept[*]" in [finding["holder"] for finding in done.report["findings"]], done.stderr
    assert not missing(done.report)


def test_a_vanished_folder(shop):
    shop.write("train.py", leak(each="if step == 1: os.system('rm -r $WHYOOM_RECORDING')"))
    done = shop.whyoom("run", "train.py")
    assert (done.returncode, done.stdout) == (0, "finished 60\n")
    assert "recording has stopped" in done.stderr and "the recording was lost" in done.stderr


def test_a_daemons_file_on_descriptor_2_gets_no_message(shop):
    before = "os.close(2); data = open('data', 'w'); assert data.fileno() == 2"
    shop.write("train.py", leak(before=before, each="if step == 1: os.system('rm -r $WHYOOM_RECORDING')"))
    done = shop.whyoom("run", "train.py")
    assert (done.returncode, done.stdout) == (0, "finished 60\n")
    assert (shop.folder / "data").read_text() == "" and "the recording was lost" in done.stderr


def test_a_full_folder(shop):
    done = shop.diagnose(leak(before="import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))"))
    assert (done.returncode, done.stdout) == (0, "finished 60\n")
    assert "recording has stopped" in done.stderr and done.report["verdict"] == "inconclusive"


def test_a_default_folder_that_cannot_be_made(shop):
    shop.write(".whyoom", "in the way")
    (shop.folder / "tmp").mkdir()
    shop.env["TMPDIR"] = str(shop.folder / "tmp")
    done = shop.diagnose(leak())
    assert_unharmed_and_diagnosed(done)
    (recording,) = (shop.folder / "tmp").glob("whyoom-*")
    assert f"recording in {recording}" in done.stderr and recording.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("options", "result", "words"),
    [
        ("", (7, "ran\n"), "runs unwatched"),
        ("--output there", (7, "ran\n"), "runs unwatched"),
        ("--steps 5", (125, ""), "cannot keep a recording"),
    ],
)
def test_no_room_from_the_start(shop, options, result, words):
    shop.write("train.py", "print('ran'); raise SystemExit(7)")
    done = shop.call("sh", "-c", f"ulimit -f 0; exec whyoom run {options} train.py")
    assert (done.returncode, done.stdout) == result and words in done.stderr


SIGNAL_CENSUSES = """
    import glob, signal

    ballast = [[] for _ in range(1_000_000)]

    def signal_censuses(number):
        while markers := glob.glob(os.environ["WHYOOM_RECORDING"] + "/*.pending"):
            try:
                os.kill(int(open(markers[0]).read()), number)
            except (OSError, ValueError):
                pass
"""


@pytest.mark.parametrize(
    ("number", "words"), [("SIGSEGV", "a census crashed"), ("SIGALRM", "ran out of time")]
)
def test_a_census_that_crashes_or_times_out(shop, number, words):
    done = shop.diagnose(leak(SIGNAL_CENSUSES, f"signal_censuses(signal.{number})", "time.sleep(0.5)"))
    assert (done.returncode, done.stdout) == (0, "finished 60\n")
    assert words in missing(done.report) and done.report["verdict"] == "problem"


def test_a_census_that_hangs(shop):
    stop = """
        if step == 2:
            while not (pid := open(glob.glob(os.environ["WHYOOM_RECORDING"] + "/*.pending")[0]).read()):
                pass
            os.kill(int(pid), signal.SIGSTOP)
    """
    done = shop.diagnose(leak(SIGNAL_CENSUSES, stop))
    assert (done.returncode, done.stdout) == (0, "finished 60\n")
    assert "did not finish" in missing(done.report) and done.report["findings"][0]["holder"] == "kept[*]"


def test_a_census_that_cannot_be_forked(shop):
    # A seccomp filter that refuses `clone` with no flags, as a full process table would.
    refuse = """
        import ctypes, platform, struct

        clone = {"x86_64": 56, "aarch64": 220}[platform.machine()]
        rules = [(32, 0, 0, 0), (21, 0, 3, clone), (32, 0, 0, 16), (21, 0, 1, 0)]
        rules += [(6, 0, 0, 0x5000B), (6, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
        prctl = ctypes.CDLL(None).prctl
        assert prctl(38, 1, 0, 0, 0) == 0
        assert prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
    """
    done = shop.diagnose(leak(refuse))
    assert (done.returncode, done.stdout) == (0, "finished 60\n")
    assert "could not fork" in missing(done.report)
    assert done.report["findings"][0]["cause"] == "unexplained"


def test_the_supervisor_killed(shop):
    shop.write("train.py", leak(each="if step == 20: os.kill(os.getppid(), 9)"))
    done = shop.whyoom("run", "train.py")
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, "finished 60\n")
    while list(shop.folder.glob(".whyoom/*/*.pending")):
        time.sleep(0.1)
    assert "kept[*]" in shop.whyoom("report").stdout


def test_threads_allocating_while_workers_fork(shop):
    before = """
        import threading

        done = threading.Event()

        def churn():
            while not done.is_set():
                torch.ones(64).add(1)
                time.sleep(0.0005)

        threads = [threading.Thread(target=churn) for _ in range(32)]
        [thread.start() for thread in threads]
    """
    each = """
        loader = torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork")
        assert step % 6 or sum(map(int, loader)) == 6
    """
    assert_unharmed_and_diagnosed(shop.diagnose(leak(before, each, "done.set()")))


def test_children_that_fork_while_libraries_are_listed_can_load_one(shop):
    before = """
        import multiprocessing, signal, threading

        def load():
            signal.alarm(60)
            import _lzma, _sqlite3

        def launch():
            while len(kept) < 60:
                children.append(multiprocessing.get_context("fork").Process(target=load))
                children[-1].start()

        children, launcher = [], threading.Thread(target=launch)
    """
    each = "step or launcher.start(); time.sleep(0.005)"
    after = "launcher.join(); assert not any(child.join() or child.exitcode for child in children)"
    done = shop.diagnose(leak(before, each, after))
    assert (done.returncode, done.stdout) == (0, "finished 60\n"), done.stderr


def test_a_generator_that_is_closed_while_its_list_is_watched(shop):
    program = """
        import torch

        def collect():
            seen = []
            while True:
                seen.append((yield))

        def main(steps):
            sink = collect()
            next(sink)
            for step in range(steps):
                sink.send(torch.ones(1 << 18))
            sink.close()
            return [b"\\xff" * size for size in range(32, 48) for _ in range(3000)]

        print(sum(len(main(steps)) for steps in range(8, 48, 3)))
    """
    done = shop.diagnose(program)
    assert (done.returncode, done.stdout) == (0, "672000\n"), done.stderr


def test_a_program_that_lists_libraries_with_a_callback_in_python(shop):
    # As threadpoolctl does. The loader's lock is held while the callback waits for the GIL.
    before = """
        import ctypes, faulthandler
        faulthandler.dump_traceback_later(60, exit=True)
        visit = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(lambda *_: time.sleep(1e-5) or 0)
    """
    done = shop.diagnose(leak(before, each="ctypes.CDLL(None).dl_iterate_phdr(visit, None)"))
    assert (done.returncode, done.stdout) == (0, "finished 60\n"), done.stderr


def test_a_recorder_that_gets_no_more_memory_stops(shop):
    after = """
        import resource
        tensors, limits = [], resource.getrlimit(resource.RLIMIT_AS)
        # Malloc has room left in its heap, and the recorder's table of blocks must grow.
        room = [bytes(50_000) for _ in range(2000)]
        del room[::2]
        resource.setrlimit(resource.RLIMIT_AS, (1, limits[1]))
        try:
            for _ in range(300_000):
                tensors.append(torch.UntypedStorage(1))
        except (MemoryError, RuntimeError):
            pass
        resource.setrlimit(resource.RLIMIT_AS, limits)
    """
    done = shop.diagnose(leak(after=after))
    assert (done.returncode, done.stdout) == (0, "finished 60\n"), done.stderr
    assert "could get no more memory" in " ".join(done.stderr.split())


def test_a_graph_a_million_nodes_deep(shop):
    before = """
        deep = torch.ones(1, requires_grad=True)
        for _ in range(1_000_000):
            deep = deep.neg()
    """
    assert_unharmed_and_diagnosed(shop.diagnose(leak(before, after="del deep")))


def test_no_object_of_the_program_is_run(shop):
    before = """
        import warnings, numpy
        warnings.simplefilter("ignore")

        def tripwire(name):
            def run(*arguments, **options):
                if armed:
                    open("tripped", "a").write(name + " ")
                return {"__hash__": 1, "__len__": 1, "__repr__": ""}.get(name, NotImplemented)
            return run

        armed = False
        names = [f"__{name}__" for name in "repr str eq hash getattr del len iter sizeof index".split()]
        traps = {name: tripwire(name) for name in names} | {"shape": property(tripwire("shape"))}
        Meta = type("Meta", (type,), {"__getattr__": tripwire("meta"), "__repr__": tripwire("meta")})
        Hostile = Meta("Hostile", (), traps)

        class Spy(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, arguments=(), options=None):
                tripwire("torch function")()
                return super().__torch_function__(function, types, arguments, options or {})

        class Wrapper(torch.Tensor):
            __torch_dispatch__ = classmethod(tripwire("dispatch"))

        big = lambda: torch.ones(1 << 16)
        hostile, key = Hostile(), Hostile()
        hostile.tensor, hostile.me = big(), hostile
        with torch.autograd.graph.saved_tensors_hooks(lambda x: [x.detach()], tripwire("unpack")):
            hooked = big().requires_grad_().exp()
        zoo = [
            {key: big(), "\\x1b[31m": big(), "\\ud800": big()},
            type("Bag", (dict,), traps)(a=big()),
            type("Row", (list,), traps)([big()]),
            type("list", (), traps)(),
            big().as_subclass(Spy),
            torch.Tensor._make_wrapper_subclass(Wrapper, (3,), dispatch_sizes_strides_policy="sizes"),
            torch.empty(1 << 40, device="meta"),
            torch.eye(300).to_sparse(),
            torch.eye(300).to_sparse_csr(),
            torch.nested.nested_tensor([big(), torch.ones(3)]),
            torch.nested.nested_tensor([big(), torch.ones(3)], layout=torch.jagged),
            big().to_mkldnn(),
            big().untyped_storage(),
            numpy.empty(2, dtype=object),
        ]
        gc.freeze()
        armed = True
    """
    done = shop.diagnose(leak(before, after="armed = False"))
    assert_unharmed_and_diagnosed(done)
    assert not (shop.folder / "tripped").exists(), (shop.folder / "tripped").read_text()


def test_beside_a_debugger_coverage_and_profiler(shop):
    before = """
        import coverage, io, pdb

        measured = coverage.Coverage(data_file=None)
        measured.start()
        (lambda: None)()
        profiler = torch.profiler.profile(profile_memory=True)
        profiler.start()
    """
    each = """
        if step == 30:
            measured.stop()
            pdb.Pdb(stdin=io.StringIO("next\\np step + 1000\\ncontinue\\n"), stdout=sys.stdout).set_trace()
    """
    after = """
        profiler.stop()
        linear = [event for event in profiler.events() if event.name == "aten::linear"]
        assert sum(event.cpu_memory_usage for event in linear) == 60 << 20
        assert measured.get_data().measured_files()
    """
    done = shop.diagnose(leak(before, each, after))
    assert_unharmed_and_diagnosed(done)
    assert "1030" in done.stdout or "1031" in done.stdout


def test_whyoom_inside_whyoom(shop):
    shop.write("train.py", leak())
    done = shop.whyoom("run", "--", "whyoom", "run", "--json", "inner.json", "train.py")
    assert (done.returncode, done.stdout) == (0, "finished 60\n")
    assert json.loads((shop.folder / "inner.json").read_text())["findings"][0]["holder"] == "kept[*]"
    assert "inconclusive" in done.stderr


def test_a_torch_that_cannot_be_hooked(shop):
    shop.write("torch/__init__.py", "")
    done = shop.diagnose("import torch; print('finished')")
    assert (done.returncode, done.stdout, done.report["verdict"]) == (0, "finished\n", "inconclusive")
    assert "could not be hooked" in missing(done.report)


def test_a_census_during_updates_in_place_copies_almost_nothing(shop):
    # The program measures its own tree, census child included, while a child is alive.
    program = """
        import glob, os, torch

        def pss(pid, name="Pss_Anon"):
            lines = open(f"/proc/{pid}/smaps_rollup")
            return next(int(line.split()[1]) for line in lines if line.startswith(name))

        weights = [torch.ones(1 << 24) for _ in range(32)]
        model, alone, together = torch.nn.Linear(4, 4), pss("self", "Anonymous"), []
        for step in range(8):
            model(torch.ones(4))
            for weight in weights:
                weight.add_(1)
                for marker in glob.glob(os.environ["WHYOOM_RECORDING"] + "/*.pending"):
                    try:
                        child = int(open(marker).read())
                        together.append(pss("self") + pss(child))
                    except (OSError, ValueError, StopIteration):
                        pass
        print(alone, len(together), max(together))
    """
    done = shop.diagnose(program)
    alone, samples, most = map(int, done.stdout.split())
    assert alone > 2 << 20 and samples > 0
    assert most < 1.1 * alone


def test_everything_killed_in_mid_leak(shop):
    wait = """
        import glob
        time.sleep(1), model(torch.ones(256, 8)), time.sleep(1)
        while glob.glob(os.environ["WHYOOM_RECORDING"] + "/*.pending"):
            time.sleep(0.1)
        print("leaked", flush=True)
        time.sleep(300)
    """
    shop.write("train.py", leak(after=wait))
    options = {"cwd": shop.folder, "env": shop.env, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(["whyoom", "run", "train.py"], **options) as run:
        assert run.stdout.readline() == b"leaked\n"
        os.killpg(run.pid, signal.SIGKILL)
    shop.whyoom("report", "--json", "report.json")
    report = json.loads((shop.folder / "report.json").read_text())
    assert (report["ended"]["how"], report["findings"][0]["holder"]) == ("killed", "kept[*]")


def test_deep_recursion_makes_few_stacks_and_short_workers_few_censuses(shop):
    program = """
        import multiprocessing, sys, torch

        def down(depth):
            return torch.ones(256) + (down(depth - 1) if depth else 0)

        def work(_):
            model = torch.nn.Linear(16, 16)
            for _ in range(8):
                model(torch.ones(4, 16))

        sys.setrecursionlimit(5000)
        down(4000)
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            pool.map(work, range(8), 1)
    """
    assert shop.diagnose(program).returncode == 0
    records = [json.loads(line) for file in shop.folder.glob(".whyoom/*/process-*") for line in file.open()]
    assert 100 < max(len(record["stacks"]["nodes"]) for record in records if "stacks" in record) < 400
    assert 1 <= len(list(shop.folder.glob(".whyoom/*/census-*"))) <= 3


def test_steps_stops_a_thread_that_trains(shop):
    program = """
        import threading, time, torch

        def train():
            model = torch.nn.Linear(8, 8)
            try:
                for step in range(50_000):
                    model(torch.ones(8)).sum().backward()
                    time.sleep(0.01)
            finally:
                print("saved")

        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        print("went on")
    """
    done = shop.diagnose(program, "--steps", "10")
    assert (done.returncode, done.stdout) == (0, "saved\n"), done.stderr
    assert not missing(done.report)
