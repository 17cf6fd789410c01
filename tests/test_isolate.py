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
        ("nearest-neighbour-search", 400, "malloc", "trim-malloc"),
        ("variable-length-vocoder", 80, "onednn", "no-onednn-cache"),
    ],
)
def test_growth_is_placed(shop, case, steps, place, cure):
    done, found, results = isolate(shop, CASES / case / "bad.py", "--steps", str(steps))
    assert (done.returncode, found) == (0, place), done.stdout
    assert (results["unchanged"], results[cure]) == ("grows", "flat")


def test_a_healthy_program_needs_no_experiments(shop):
    done, place, results = isolate(shop, CASES / "nearest-neighbour-search/good.py", "--steps", "400")
    assert (done.returncode, place, results) == (0, "nowhere", {"unchanged": "flat"}), done.stdout
