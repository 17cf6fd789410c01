"""`whyoom isolate`."""

import json
from pathlib import Path

import pytest

CASES = Path(__file__).parent / "cases"


def isolate(shop, script, *flags):
    done = shop.whyoom("isolate", "--json", "report.json", *flags, script)
    report = json.loads((shop.folder / "report.json").read_text())
    return (
        done,
        report["conclusion"]["place"],
        {each["name"]: each["result"] for each in report["experiments"]},
    )


@pytest.mark.parametrize(
    ("case", "steps", "place", "cure"),
    [
        pytest.param("packet-features-ctypes", 100, "data-pipeline", "one-batch", marks=pytest.mark.versions),
        pytest.param("nearest-neighbour-search", 400, "malloc", "trim-malloc", marks=pytest.mark.slow),
        pytest.param("variable-length-vocoder", 80, "onednn", "no-onednn-cache", marks=pytest.mark.slow),
    ],
)
def test_growth_is_placed(shop, case, steps, place, cure):
    done, found, results = isolate(shop, CASES / case / "bad.py", "--steps", str(steps))
    assert (done.returncode, found) == (0, place), done.stdout
    assert (results["unchanged"], results[cure]) == ("grows", "flat")


def test_a_healthy_program_needs_no_experiments(shop):
    done, place, results = isolate(shop, CASES / "nearest-neighbour-search/good.py", "--steps", "400")
    assert (done.returncode, place, results) == (0, "nowhere", {"unchanged": "flat"}), done.stdout


LOSES_MEMORY = """
    import ctypes, gc, time
    import torch
    from torch.utils.data import DataLoader, Dataset, get_worker_info

    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p

    def lose(*_):
        ctypes.memset(libc.malloc(400_000), 1, 400_000)

    class Rows(Dataset):
        def __len__(self):
            return 300

        def __getitem__(self, index):
            if get_worker_info():
                lose()
            return torch.randn(32)

    model, workers = torch.nn.Linear(32, 1), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    {before}
    for batch in DataLoader(Rows(), num_workers=workers):
        model(batch).square().mean().backward()
        optimizer.step()
        time.sleep(0.003)
        {within}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "within", "place", "cure"),
    [
        ("workers = 1", "", "workers", "no-workers"),
        ("model.weight.register_hook(lose)", "", "backward", "no-backward"),
        ("optimizer.register_step_post_hook(lose)", "", "optimizer", "no-optimizer-step"),
        (
            "gc.disable()",
            "ring = [b'x' * (400_000 + workers)]; ring.append(ring)",
            "garbage",
            "collect-garbage",
        ),
    ],
)
def test_each_part_of_the_loop_can_be_singled_out(shop, before, within, place, cure):
    done, found, results = isolate(
        shop, shop.write("train.py", LOSES_MEMORY.format(before=before, within=within))
    )
    assert (done.returncode, found, results.get(cure)) == (0, place, "flat"), done.stdout
