"""`whyoom explain` on what PyTorch itself writes, on the simulated GPU."""

import gzip
import json
import pickle

import pytest
from conftest import Workshop

PROGRAM = """
import json, pathlib, torch

def train(name, steps, keep):
    torch.cuda.memory._record_memory_history(stacks="python")
    torch.cuda.reset_peak_memory_stats()
    kept = []
    try:
        for step in range(steps):
            output = model(torch.randn(256, 512, device="cuda"))
            output.square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if keep:
                kept.append(output.detach().clone())
            if name == "spike" and step % 20 == 19:
                with torch.no_grad():
                    model(torch.randn(20_000, 512, device="cuda"))
    finally:
        torch.cuda.memory._dump_snapshot(f"{name}.pickle")
        pathlib.Path(f"{name}.json").write_text(json.dumps(torch.cuda.memory_stats()))
        torch.cuda.memory._record_memory_history(None)

model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 4096)).cuda()
optimizer = torch.optim.Adam(model.parameters())
train("healthy", 60, keep=False)
train("spike", 60, keep=False)
train("short", 2, keep=True)
torch.save(model.state_dict(), "weights.pt")
torch.cuda.empty_cache()
train("leak", 1000, keep=True)
"""


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("crashed"))
    shop.write("train.py", PROGRAM)
    done = shop.whyoom("run", "--simulate-gpu", "1GiB", "--allow-writes", "train.py")
    assert "OutOfMemoryError" in done.stderr, done.stderr
    shop.write("train.log", done.stderr)
    return shop


def explain(shop, name, **options):
    done = shop.whyoom("explain", name, "--json", "report.json", **options)
    assert done.returncode == 0, done.stderr
    return json.loads((shop.folder / "report.json").read_text())


def test_a_leak_that_ran_out_of_memory(crashed):
    report = explain(crashed, "leak.pickle")
    [finding] = report["findings"]
    assert (finding["cause"], finding["holder"], finding["blame"]) == ("unexplained", None, None)
    assert finding["bytes_per_step"] == pytest.approx(4 << 20, rel=0.01)
    assert crashed.line(finding["allocated_at"]) == "kept.append(output.detach().clone())"
    assert report["ended"]["how"] == "oom" and report["oom"]["requested"] > 0
    assert any("holds" in note["message"] and note["kind"] == "missing" for note in report["notes"])


@pytest.mark.parametrize(
    "name, verdict, causes",
    [
        ("healthy", "healthy", []),
        ("short", "inconclusive", []),
        ("spike", "problem", ["spike"]),
        ("leak", "problem", ["unexplained"]),
    ],
)
def test_verdicts_and_pytorchs_own_totals(crashed, name, verdict, causes):
    report = explain(crashed, f"{name}.pickle")
    assert (report["verdict"], [finding["cause"] for finding in report["findings"]]) == (verdict, causes)
    stats = json.loads((crashed.folder / f"{name}.json").read_text())
    [memory] = report["memories"]
    assert [memory[key] for key in ["final", "final_reserved", "peak_requested", "peak_reserved"]] == [
        stats["allocated_bytes.all.current"],
        stats["reserved_bytes.all.current"],
        stats["requested_bytes.all.peak"],
        stats["reserved_bytes.all.peak"],
    ]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_protocol_reads_the_same(crashed, protocol, pack):
    snapshot = pickle.loads((crashed.folder / "spike.pickle").read_bytes())
    again = explain(crashed, "-", input=pack(pickle.dumps(snapshot, protocol)), text=False)
    first = explain(crashed, "spike.pickle")
    assert (again["memories"], again["findings"]) == (first["memories"], first["findings"])


def test_the_log_gives_the_line_and_the_next_command_but_no_cause(crashed):
    report = explain(crashed, "train.log")
    assert report["verdict"] == "inconclusive" and report["summary"].startswith("cuda:0 is full")
    assert report["oom"]["at"]["line"] == explain(crashed, "leak.pickle")["oom"]["at"]["line"]
    command = report["notes"][-1]["message"].splitlines()[-1]
    assert command.startswith("whyoom run ") and command.endswith("train.py")


def test_a_message_as_the_argument(shop):
    assert explain(shop, "DataLoader worker (pid 5) is killed by signal: Killed.")["ended"]["how"] == "killed"


def test_bad_input_is_named(crashed):
    (crashed.folder / "cut.pickle").write_bytes((crashed.folder / "leak.pickle").read_bytes()[:50_000])
    for name, words in [
        ("weights.pt", "model checkpoint"),
        ("cut.pickle", "cut short"),
        ("train.py", "no out-of-memory error"),
        ("missing.log", "cannot open missing.log"),
        (".", "is a folder"),
    ]:
        done = crashed.whyoom("explain", name)
        assert done.returncode == 2 and words in done.stderr, done.stderr


def test_a_pickle_is_never_executed(shop):
    class Payload:
        def __reduce__(self):
            return open, (str(shop.folder / "ran"), "w")

    (shop.folder / "a.pickle").write_bytes(pickle.dumps({"segments": [Payload()]}))
    done = shop.whyoom("explain", "a.pickle")
    assert done.returncode == 2 and "Nothing in it was run" in done.stderr
    assert not (shop.folder / "ran").exists()
