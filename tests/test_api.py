"""The Python API, in small real programs."""

import json
import sys
import textwrap
from pathlib import Path

import jsonschema
import pytest

SCHEMA = json.loads((Path(__file__).parents[1] / "docs" / "report.schema.json").read_text())
MIB = 1 << 20

LEAK = """
import json, sys, whyoom

def train(keep, device="cpu"):
    import torch
    model, kept = torch.nn.Linear(4, 4096).to(device), []
    for _ in range(20):
        output = model(torch.ones(128, 4, device=device))
        output.sum().backward()
        if keep:
            kept.append(output.detach())

def tell(**results):
    for name, result in results.items():
        print(json.dumps([name, result.to_dict() if hasattr(result, "to_dict") else result]), flush=True)
"""


def run(shop, program, *launcher):
    """What the program passed to `tell`, by name."""
    shop.write("train.py", LEAK + textwrap.dedent(program))
    done = shop.call(*(launcher or [sys.executable]), "train.py")
    assert done.returncode == 0, done.stderr
    return {"stderr": done.stderr, **dict(map(json.loads, done.stdout.splitlines()))}


def assert_leak(shop, report, memory="cpu"):
    jsonschema.validate(report, SCHEMA)
    [finding] = report["findings"]
    assert (finding["cause"], finding["memory"], finding["holder"]) == (
        "retained",
        memory,
        "train(): kept[*]",
    )
    assert shop.line(finding["blame"]) == "kept.append(output.detach())"
    assert (finding["bytes_per_step"], report["ended"]["step"]) == (2 * MIB, 20)


def test_importing_loads_nothing(shop):
    program = "import sys; before = set(sys.modules); import whyoom; print(*set(sys.modules) - before)"
    assert shop.call(sys.executable, "-c", program).stdout == "whyoom\n"


def test_blocks_are_diagnosed_one_after_another_and_leave_nothing_behind(shop):
    (shop.folder / "tmp").mkdir()
    shop.env["TMPDIR"] = str(shop.folder / "tmp")
    told = run(
        shop,
        """
        import ctypes, os, types
        def hooks():
            free_code = ctypes.c_size_t.from_address(id(types.CodeType) + 48).value
            return [free_code, len(os.listdir("/proc/self/task")), [repr(f) for f in sys.meta_path]]

        with whyoom.watch() as first:
            tell(torch_was_imported="torch" in sys.modules)
            train(keep=True)
        import torch
        existing, before = [torch.ones(1 << 20) for _ in range(2)], hooks()
        for keep in [False, True]:
            with whyoom.watch() as each:
                during = hooks()
                existing.pop()
                train(keep)
            tell(**{f"keep={keep}": each.report})
        with whyoom.watch() as outer:
            with whyoom.watch() as inner:
                train(keep=True)
        for _ in range(10):
            with whyoom.watch() as once:
                torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        try:
            with whyoom.watch() as failed:
                torch.ones(2) @ torch.ones(3)
        except RuntimeError:
            tell(failed=failed.report)
        tell(first=first.report, outer=outer.report, inner=inner.report, once=once.report)
        tell(text=str(first.report), page=first.report.to_html(), hooks=[before, during, hooks()])
        """,
    )
    assert (told["torch_was_imported"], told["stderr"]) == (False, "")
    for name in ("first", "keep=True", "outer", "inner"):
        assert_leak(shop, told[name])
    assert told["keep=False"]["verdict"] == "healthy"
    assert (told["once"]["verdict"], told["once"]["loops"]) == ("inconclusive", [])
    assert told["failed"]["ended"]["how"] == "exception"
    assert told["text"].startswith("leak: cpu grows 2 MiB per step") and "kept[*]" in told["page"]
    before, during, after = told["hooks"]
    assert (before[0], before[2]) == (after[0], after[2]) and during[0] != before[0]
    assert not list((shop.folder / "tmp").glob("whyoom-*"))


def test_marked_steps_and_workers(shop):
    told = run(
        shop,
        """
        import torch
        whyoom.step()
        kept = []
        def serve(request):
            kept.append(torch.ones(1 << 19))
            whyoom.step()
        with whyoom.watch() as marked:
            list(map(serve, range(30)))

        class Hoard(torch.utils.data.Dataset):
            seen = []
            def __len__(self):
                return 40
            def __getitem__(self, index):
                self.seen.append(torch.ones(1 << 19))
                return index
        with whyoom.watch() as workers:
            for batch in torch.utils.data.DataLoader(Hoard(), num_workers=1):
                batch + 1
        with whyoom.watch():
            outliving = torch.utils.data.DataLoader(range(2), num_workers=1, persistent_workers=True)
            list(outliving)
        list(outliving)
        del outliving
        tell(marked=marked.report, workers=workers.report)
        """,
    )
    [finding] = told["marked"]["findings"]
    assert (finding["holder"], told["marked"]["ended"]["step"]) == ("kept[*]", 30)
    assert finding["bytes_per_step"] == 2 * MIB
    [finding] = told["workers"]["findings"]
    assert (finding["process"], shop.line(finding["blame"])) == (
        "worker",
        "self.seen.append(torch.ones(1 << 19))",
    )
    assert told["stderr"] == ""


def test_a_block_may_be_what_imports_torch_under_whyoom_run(shop):
    told = run(shop, "with whyoom.watch() as w: train(True)\ntell(block=w.report)", "whyoom", "run")
    assert_leak(shop, told["block"])
    assert "train(): kept[*]" in told["stderr"]


def test_a_block_after_the_run_has_stopped_recording(shop):
    program = """
        import os, shutil
        shutil.rmtree(os.environ["WHYOOM_RECORDING"])
        train(False)
        with whyoom.watch() as w:
            train(True)
            exec("def short_lived(): pass", {})
        tell(block=w.report)
    """
    assert_leak(shop, run(shop, program, "whyoom", "run")["block"])


@pytest.mark.versions
def test_why_and_top(shop):
    told = run(
        shop,
        """
        import torch, weakref
        class Box:
            def __repr__(self):
                raise SystemExit("the program's code was run")
        def paths(obj_is_here):
            return [holder.path for holder in whyoom.why(obj_is_here)]

        model, box = torch.nn.Linear(1024, 1024), Box()
        box.big = torch.ones(8 << 20)
        cache, row = {"latest\\x1b": box.big}, box.big[:4]
        batches = [torch.ones(1 << 18) for _ in range(16)]
        tell(why=whyoom.why(box.big), why_text=str(whyoom.why(box.big)), local=paths(model.bias))
        tell(nothing=[list(found := whyoom.why(Box())), str(found)])
        loop = Box()
        loop.me = loop
        loop = weakref.ref(loop)
        tell(cycle=[holder.path for holder in whyoom.why(loop())])
        del box.big, cache
        tell(top=[[h.path, h.memory, h.bytes] for h in whyoom.top(3)], top_text=str(whyoom.top()))
        """,
    )
    jsonschema.validate(told["why"], SCHEMA)
    # The order of equally short paths depends on the version of Python.
    *references, view = [note["holder"] for note in told["why"]["notes"]]
    assert (sorted(references), view) == (["box.big", 'cache["latest\\u{1b}"]'], "row")
    assert told["why_text"].splitlines()[-1].split() == ["row", "shares", "its", "memory"]
    assert told["local"] == ["paths(): obj_is_here", "model.bias"]
    assert told["nothing"] == [[], "no variable or Python object keeps it alive"]
    assert told["cycle"] == ["the cycle Box.me is Box: Box"]
    assert told["top"] == [
        ["row", "cpu", 32 * MIB],
        ["batches[*]", "cpu", 16 * MIB],
        ["model.weight", "cpu", 4 * MIB],
    ]
    assert "16 tensors, float32[262144]" in told["top_text"]


def test_under_whyoom_run_on_a_simulated_gpu(shop):
    told = run(
        shop,
        """
        import torch
        weights = torch.empty(1 << 28, device="cuda")
        with whyoom.watch() as leaking:
            train(keep=True, device="cuda")
        tell(leaking=leaking.report, peak=torch.cuda.max_memory_allocated())
        tell(top=[[h.path, h.memory, h.bytes] for h in whyoom.top(1)])
        try:
            with whyoom.watch() as full:
                torch.empty(3 << 27, device="cuda")
        except torch.OutOfMemoryError:
            tell(full=full.report)
        """,
        *("whyoom", "run", "--simulate-gpu", "2GiB", "--json", "report.json"),
    )
    assert_leak(shop, told["leaking"], "cuda:0")
    assert told["leaking"]["simulated"] and told["leaking"]["memories"][0]["peak"] == told["peak"]
    assert told["top"] == [["weights", "cuda:0", 1 << 30]]
    assert (told["full"]["ended"]["how"], told["full"]["findings"][0]["cause"]) == ("oom", "too-big")
    whole_run = json.loads((shop.folder / "report.json").read_text())
    assert "train(): kept[*]" in [finding["holder"] for finding in whole_run["findings"]]


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("with whyoom.watch() as w: w.report", "no report until the block has ended"),
        ("with whyoom.watch() as w, w: pass", "has already begun"),
        ("whyoom.top(0)", "a whole number from 1 up"),
    ],
)
def test_misuse_is_explained(shop, program, message):
    assert message in shop.call(sys.executable, "-c", f"import whyoom\n{program}").stderr
