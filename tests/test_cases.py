"""Every program in tests/cases gets the diagnosis in its expect.toml."""

import json
from collections import Counter
from pathlib import Path

import jsonschema
import pytest

try:
    import tomllib
except ImportError:
    import tomli as tomllib

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
SCHEMA = json.loads(next((ROOT / "docs").glob("*.schema.json")).read_text())
# Between them, these read every layout that differs between versions.
ON_EVERY_VERSION = {
    "batch-job-failure-report-bad",
    "cached-method-features-bad",
    "custom-activation-function-bad",
    "nested-batch-inference-bad",
    "resume-recommender-bad",
    "running-total-graph-bad",
    "sentence-embedding-export-bad",
    "step-based-training-loop-bad",
    "two-phase-host-ram-bad",
    "two-phase-host-ram-good",
}


def programs():
    """`make test` has time for the healthy cases, and for two of each cause in each memory."""
    seen = Counter()
    for path in sorted(CASES.glob("*/expect.toml")):
        expect = tomllib.loads(path.read_text())
        kind, needs_gpu = (expect["cause"], expect["memory"]), "cuda" in expect["needs"]
        seen[kind] += 1
        is_chosen = seen[kind] <= 2 or expect["cause"] == "none"
        for script in sorted(path.parent.glob("*.py")):
            name = f"{path.parent.name}-{script.stem}"
            if not needs_gpu:
                # Tensors are counted exactly, so a mended program tells least.
                is_mended = script.stem == "good" and script.with_stem("bad").exists()
                often = is_chosen and not (is_mended and expect["memory"] == "device")
                marks = (
                    pytest.mark.versions if name in ON_EVERY_VERSION else [] if often else pytest.mark.slow
                )
                yield pytest.param(script, expect, [], id=name, marks=marks)
            often = needs_gpu or (name in ON_EVERY_VERSION and expect["memory"] == "device")
            flags = ["--simulate-gpu", expect.get("gpu", "8GiB")]
            yield pytest.param(
                script, expect, flags, id=f"{name}-gpu", marks=[] if often else pytest.mark.slow
            )


def test_steps_are_the_same_on_several_threads(shop):
    program = (CASES / "validation-spike" / "good.py").read_text()
    threads = {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    [loop] = shop.diagnose(program, "--steps", "20", env=threads).report["loops"]
    assert (loop["kind"], loop["steps"]) == ("training", 20)


@pytest.mark.slow
@pytest.mark.parametrize("case", sorted(CASES.glob("*/bad.py")), ids=lambda script: script.parent.name)
def test_what_check_patches_is_healthy(shop, case):
    expect = tomllib.loads(case.with_name("expect.toml").read_text())
    script = shop.write("train.py", case.read_text())
    patch = shop.whyoom("check", "--diff", "train.py").stdout
    found = json.loads(shop.whyoom("check", "--output-format", "json", "train.py").stdout)["diagnostics"]
    if not any(each["patch"] and shop.line(each) in expect["lines"] for each in found):
        pytest.skip("check has no patch for this case's mistake")
    shop.call("git", "apply", input=patch, check=True)
    flags = ["--simulate-gpu", expect.get("gpu", "8GiB")] if "cuda" in expect["needs"] else []
    done = shop.diagnose(script.read_text(), *flags)
    causes = [finding["cause"] for finding in done.report["findings"]]
    if (case.parent.name, causes) == ("sentence-embedding-export", ["fragmentation"]):
        pytest.xfail("the view is cured, but the small copies can fragment malloc's heap")
    assert (done.returncode, done.report["verdict"]) == (0, "healthy"), done.stderr


@pytest.mark.parametrize(("script", "expect", "flags"), list(programs()))
def test_case(shop, script, expect, flags):
    done = shop.diagnose(script.read_text(), *flags)
    report = done.report
    jsonschema.validate(report, SCHEMA)
    if script.stem == "good":
        assert (report["verdict"], report["findings"]) == ("healthy", []), done.stderr
        return
    assert report["verdict"] == "problem", done.stderr
    first = report["findings"][0]
    assert first["cause"] in [expect["cause"], *expect.get("also", [])], done.stderr
    assert all(name in (first["holder"] or "") for name in expect["holder"]), done.stderr
    holders = " ".join(finding["holder"] or "" for finding in report["findings"])
    assert not any(name in holders for name in expect.get("innocent", [])), done.stderr
    assert shop.line(first["blame"]) in expect["lines"], done.stderr
    assert first["advice"]
