"""The recorder sees which line makes a holder grow, and the program cannot tell.

A line that ends in `# Change name` is expected to be the only one that grows the holder `name`.
"""

import json
import re

import pytest

pytestmark = pytest.mark.versions

START = """
    import collections, functools, os, queue, sys, threading, weakref
    import torch

    model = torch.nn.Linear(8, 256)

    def make():
        return model(torch.ones(256, 8)).detach()
"""


def records(shop, kind):
    for file in sorted(shop.folder.glob(f".whyoom/*/{kind}-*.whyoom")):
        yield {key: value for line in file.open() for key, value in json.loads(line).items()}


def name_of(path):
    """The variable, attributes and keys on a holder's path."""
    ((kind, root),) = path["root"].items()
    names = [value for link in path["links"] if isinstance(link, dict) for value in link.values()]
    names = [name["name"] if isinstance(name, dict) else str(name) for name in names]
    return ".".join([root if kind == "registered" else root["name"], *names])


def observed(shop):
    """For each holder, each change with the innermost line of the program's own that made it."""
    found = {}
    for file in records(shop, "process"):
        frames, nodes = file["stacks"]["frames"], file["stacks"]["nodes"]
        for observation in file["process"].get("observations", []):
            changes = found.setdefault(name_of(observation["holder"]), set())
            for store in observation["stores"]:
                stack, frame = nodes[store["stack"] - 1]
                while not frames[frame]["user"]:
                    stack, frame = nodes[stack - 1]
                changes.add((store["change"], frames[frame]["line"]))
    return found


def limits(shop):
    holdings = [found for file in records(shop, "census") for found in file["census"]["census"]["holdings"]]
    return {name_of(holding["path"]): holding["limit"] for holding in holdings if holding.get("limit")}


def assert_marked_lines_are_observed(shop):
    expected = {}
    for number, line in enumerate((shop.folder / "train.py").read_text().splitlines(), 1):
        if mark := re.search(r"# (added|enlarged|replaced|removed) (\S+)$", line):
            expected.setdefault(mark[2], set()).add((mark[1], number))
    found = observed(shop)
    assert expected and {name: found.get(name) for name in expected} == expected, found


def test_every_kind_of_container_and_variable(shop):
    program = """
        class Slotted:
            __slots__ = ("image",)

        class Shared:
            frames = []

        def main():
            rows, seen, window = [], set(), collections.deque()
            records = [{"image": None} for _ in range(3000)]
            slots, ring = [Slotted() for _ in range(500)], [None] * 500
            joined, copied, total = torch.ones(0, 256), [], torch.zeros(())
            hidden = torch.ones(256, 256)
            for step in range(60):
                x = make()
                rows.append(  # added rows
                    x + 1,
                )
                seen.add(x + 2)  # added seen
                window.extend([x + 3, x + 3])  # added window
                window.popleft()  # removed window
                records[step]["image"] = x + 4  # added records.image
                slots[step].image = x + 5  # added slots.image
                ring[step] = x + 6  # added ring
                Shared.frames.append(x + 7)  # added Shared.frames
                joined = torch.cat([joined, x])  # enlarged joined
                copied = copied + [x + 8]  # added copied
                total += model(torch.ones(256, 8)).exp().sum()  # replaced total
                hidden = (hidden + model.bias).tanh()  # replaced hidden

        main()
    """
    done = shop.diagnose(START + program.replace("\n        ", "\n    "))
    assert done.returncode == 0, done.stderr
    assert_marked_lines_are_observed(shop)
    assert limits(shop) == {"ring": 500}


def test_through_callbacks_libraries_and_threads(shop):
    program = """
        import atexit, heapq, itertools

        scores, done, by_request, heap, inbox = [], {}, [], [], queue.Queue(500)
        listeners, requests = [scores.append], queue.Queue()

        def serve():
            for step, x in iter(requests.get, None):
                done[step] = x  # added done
                requests.task_done()

        def handle(x):
            by_request.append(x)  # added by_request

        @functools.lru_cache(maxsize=300)
        def embed(step):
            return make()

        def probe():
            seen = []

            def hook(module, inputs, output):
                seen.append(output.clone())  # added layer._forward_hooks.seen

            return hook

        def remember():
            past = []
            while True:
                past.append((yield))  # added memory.past

        layer, memory = torch.nn.Identity(), remember()
        layer.register_forward_hook(probe())
        next(memory)
        stream = itertools.cycle(make() for _ in range(1000))
        threading.Thread(target=serve, daemon=True).start()
        for step in range(60):
            x = layer(make())
            for listener in listeners:
                listener(x + 1)  # added scores
            requests.put((step, x + 2))
            requests.join()
            thread = threading.Thread(target=handle, args=(x + 3,))
            thread.start()
            thread.join()
            heapq.heappush(heap, (step, x + 4))  # added heap.1
            inbox.put(x + 5)  # added inbox.queue
            embed(step)  # added embed.functools._lru_cache_wrapper
            memory.send(x + 6)
            next(stream)  # added stream.itertools.cycle
            atexit.register(id, x + 7)  # added at-exit
    """
    done = shop.diagnose(START + program.replace("\n        ", "\n    "))
    assert done.returncode == 0, done.stderr
    assert_marked_lines_are_observed(shop)
    assert limits(shop) == {"embed.functools._lru_cache_wrapper": 300, "inbox.queue": 500}


def test_a_thread_that_ends_before_it_is_traced_is_not_put_down_to_its_start(shop):
    program = """
        import time

        kept = []

        def handle(x):
            kept.append(x)  # added kept

        def lose_the_core(frame, event, function):
            # No trace function runs inside this one, so the new thread has come and gone by the next line.
            if event == "c_return" and function.__name__.startswith("start_"):
                while len(kept) <= step:
                    time.sleep(0.001)
                time.sleep(0.01)

        for step in range(60):
            thread = threading.Thread(target=handle, args=(make(),))
            sys.setprofile(lose_the_core if step % 2 else None)
            thread.start()
            sys.setprofile(None)
            thread.join()
    """
    done = shop.diagnose(START + program.replace("\n        ", "\n    "))
    assert done.returncode == 0, done.stderr
    assert_marked_lines_are_observed(shop)


def test_native_threads_that_enter_python_during_the_watch_do_no_harm(shop):
    # Each makes its thread state without the GIL.
    shop.write(
        "train.py",
        START
        + """
    import ctypes, time

    libc, kept = ctypes.CDLL(None), []
    enter = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(id)
    for step in range(60):
        kept.append(make())
        threads = [ctypes.c_ulong() for _ in range(40)]
        for thread in threads:
            ctypes.PyDLL(None).pthread_create(ctypes.byref(thread), None, enter, None)
            until = time.perf_counter() + 0.0005
            while time.perf_counter() < until:
                pass
        for thread in threads:
            libc.pthread_join(thread, None)
    """,
    )
    done = shop.whyoom("run", "train.py")
    assert done.returncode == 0, done.stderr
    assert "kept" in observed(shop)


def test_audit_hooks_run_on_none_of_the_programs_threads(shop):
    # A hook that gives up the GIL there can lose a signal, or let a thread end under the tracer.
    program = """
        import time

        audited, kept = set(), []

        def hook(event, arguments):
            if event == "sys.settrace" or event.startswith("sys.monitoring"):
                audited.add(sys._getframe().f_back is not None)
                time.sleep(0.001)

        sys.addaudithook(hook)
        for step in range(60):
            kept.append(make())  # added kept
            threads = [threading.Thread(target=time.sleep, args=(0.0002,)) for _ in range(20)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        print(audited)
    """
    done = shop.diagnose(START + program.replace("\n        ", "\n    "))
    assert (done.returncode, done.stdout) == (0, "{False}\n"), done.stderr
    assert_marked_lines_are_observed(shop)


def test_in_a_step_of_many_lines_and_only_now_and_then(shop):
    program = """
        import copy

        kept, others, settings = {}, [[] for _ in range(8)], [{"layer": [index]} for index in range(300)]
        for step in range(60):
            copy.deepcopy(settings)
            for other in others:
                other.append(torch.ones(1 << 12))
            x = make()
            if step % 10 == 0:
                kept[step] = x.repeat(40, 1)  # added kept
    """
    done = shop.diagnose(START + program.replace("\n        ", "\n    "))
    assert done.returncode == 0, done.stderr
    assert_marked_lines_are_observed(shop)


def test_no_trace_mode_transform_or_profiler_sees_the_watch(shop):
    program = """
        from torch.utils._python_dispatch import TorchDispatchMode

        class Count(TorchDispatchMode):
            def __torch_dispatch__(self, function, types, arguments=(), options=None):
                dispatched.append(function)
                return function(*arguments, **options or {})

        def double(x):
            y = x + 1
            return y * 2

        kept, graph, small, seen = [], [], torch.ones(2, 4), set()
        name_of = lambda _: ""
        for step in range(40):
            kept.append(torch.ones(1 << 18))  # added kept
            graph.append(model(torch.ones(1024, 8)).exp())  # added graph
            traced = torch._C._create_function_from_trace("f", double, (small,), name_of, True, False, [])
            dispatched = []
            with Count():
                double(small)
            with torch.autograd.profiler.profile() as profile:
                torch.vmap(double)(small)
            seen.add((len(list(traced.graph.nodes())), len(dispatched), len(profile.function_events)))
        print(len(seen))
    """
    done = shop.diagnose(START + program.replace("\n        ", "\n    "))
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr
    assert_marked_lines_are_observed(shop)


def test_the_program_cannot_tell_and_a_debugger_comes_first(shop):
    program = """
        class Holder:
            def __getattr__(self, name):
                sys.exit(f"{name} was asked for")

        class Spy(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, arguments=(), options=None):
                assert function is torch.ones or not spying, function
                return function(*arguments, **options or {})

        def own_tracer(frame, event, argument):
            calls.append(frame.f_code.co_name)

        holder, calls, spying = Holder(), [], False
        sys.settrace(own_tracer)
        traced = []
        for step in range(16):
            traced.append(make().repeat(4, 1))
        assert sys.gettrace() is own_tracer
        sys.settrace(None)

        holder.kept, references = [], set()
        for step in range(60):
            x = make()
            # The old holder must be freed at once, with its list, whether or not it is being watched.
            old, gone, holder = holder, weakref.ref(holder), Holder()
            holder.kept = old.kept
            del old
            assert gone() is None and sys.gettrace() is None
            with Spy():
                spying = True
                holder.kept.append(torch.ones(1 << 18))  # added holder.kept
                spying = False
            references.add(sys.getrefcount(holder.kept))
        print(calls.count("make"), len(references))
    """
    done = shop.diagnose(START + program.replace("\n        ", "\n    "), env={"WHYOOM_LOG": "debug.log"})
    assert (done.returncode, done.stdout) == (0, "16 1\n"), done.stderr
    assert_marked_lines_are_observed(shop)
    assert "traced" not in observed(shop)
    log = (shop.folder / "debug.log").read_text()
    assert all(
        words in log for words in ["command:", "census:", "the watch has ended", "another trace function"]
    )


def test_context_variables_and_numbered_attributes_are_named_as_written(shop):
    program = """
    import contextvars

    trace = contextvars.ContextVar("trace")
    context = contextvars.Context()
    for number in range(40):
        context.run(contextvars.ContextVar(f"other{number}").set, number)
    context.run(trace.set, [])
    for step in range(200):
        context.run(trace.get).append(make())  # added context.trace
        model.register_buffer(f"output_{step}", make())
    """
    done = shop.diagnose(START + program)
    assert {finding["holder"] for finding in done.report["findings"]} == {
        'context["trace"][*]',
        "model.output_*",
    }
    assert_marked_lines_are_observed(shop)


@pytest.mark.parametrize(("capacity", "verdict"), [(400, "healthy"), (10**9, "problem")])
def test_a_list_that_is_filling_is_judged_by_its_capacity(shop, capacity, verdict):
    program = f"""
    replay = []
    for step in range(160):
        replay.append(make())
        if len(replay) > {capacity}:
            replay.pop(0)
    """
    done = shop.diagnose(START + program)
    assert done.report["verdict"] == verdict, done.stderr
    assert f"at {capacity:,} items" in " ".join(done.stderr.split())


def test_stores_through_a_cache_a_future_and_a_cycle_are_observed(shop):
    program = """
    import concurrent.futures, gc

    @functools.lru_cache(maxsize=None)  # blamed
    def table(step):
        return torch.ones(512, 256)

    class Record:
        def __init__(self, trace):
            self.values = torch.ones(512, 256)
            self.trace = trace  # blamed

    class Trace:
        def __init__(self):
            self.records = [Record(self)]

    def summarise():
        return torch.ones(512, 256)

    def main():
        pool, jobs = concurrent.futures.ThreadPoolExecutor(1), []
        for step in range(120):
            make()
            table(step)
            jobs.append(pool.submit(summarise))  # blamed
            jobs[-1].exception()
            Trace()

    gc.disable()
    main()
    """
    findings = shop.diagnose(START + program).report["findings"]
    lines = enumerate((shop.folder / "train.py").read_text().splitlines(), 1)
    expected = {number: "observed" for number, line in lines if line.endswith("# blamed")}
    assert {it["blame"]["line"]: it["blame_basis"] for it in findings} == expected


def test_entries_that_pile_up_are_blamed_and_not_the_line_that_enlarges_one(shop):
    program = """
        import torch

        class Cache:
            def __init__(self):
                self.keys = torch.ones(1 << 18)

            def extend(self):
                self.keys = torch.cat([self.keys, torch.ones(64)])

        sessions = {}
        for user in range(150):
            sessions[user] = Cache()
            for _ in range(3):
                sessions[user].extend()
    """
    (finding,) = shop.diagnose(program).report["findings"]
    assert (shop.line(finding["blame"]), finding["blame_basis"]) == ("sessions[user] = Cache()", "observed")
