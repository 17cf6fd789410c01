"""Host memory: limits, killed jobs, slow growth on a large base, and several ranks."""

import json
import os
import signal
import uuid
from pathlib import Path

import pytest

MIB = 1 << 20


@pytest.fixture
def limited(shop):
    """Runs whyoom in a memory cgroup of its own, and gives the result with its report."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    groups = {line.split(":")[1]: line.split(":", 2)[2].lstrip("/") for line in lines}
    if "memory" in groups:
        parent, files = Path("/sys/fs/cgroup/memory", groups["memory"]), ["memory.limit_in_bytes"]
    else:
        parent, files = Path("/sys/fs/cgroup", groups.get("", "")), ["memory.max"]
    group = parent / f"whyoom-test-{uuid.uuid4().hex}"
    try:
        group.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")

    def run(limit, program):
        if not (group / files[0]).exists():
            pytest.skip("the memory controller is not delegated")
        (group / files[0]).write_text(str(limit))
        join = (group / "cgroup.procs").write_text
        return shop.diagnose(program, preexec_fn=lambda: join(str(os.getpid())))

    yield run
    group.rmdir()


def test_a_job_at_nine_tenths_of_its_limit_still_finishes(limited):
    program = """
        import numpy, torch

        def resident():
            lines = open("/proc/self/status")
            return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))

        ballast = numpy.ones(int(0.9 * (1 << 30)) - resident() - (40 << 20), numpy.uint8)
        model, kept = torch.nn.Linear(8, 1024), []
        for step in range(40):
            kept.append(model(torch.ones(256, 8)).detach())
            ballast[::4096] += 1
        print("finished", resident() >= 0.9 * (1 << 30))
    """
    done = limited(1 << 30, program)
    assert (done.returncode, done.stdout) == (0, "finished True\n")
    assert "a census was skipped" in done.stderr and done.report["verdict"] == "problem"
    assert 40 < done.report["findings"][0]["full_at_step"] < 160


def test_the_oom_killer_is_named_and_the_holder_survives(limited):
    program = """
        import time, torch

        model, kept = torch.nn.Linear(8, 1024), []
        while True:
            kept.append(model(torch.ones(512, 8)).detach())
            time.sleep(0.01)
    """
    done = limited(900 * MIB, program)
    assert (done.returncode, done.report["ended"]["how"]) == (-signal.SIGKILL, "killed")
    assert done.report["findings"][0]["holder"] == "kept[*]"
    assert (
        "OOM killer ended the program, at its cgroup's limit of 900 MiB" in done.report["notes"][0]["message"]
    )


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_worker_that_only_wraps_arrays_is_watched(shop, start):
    program = f"""
        import time, numpy, torch

        class Clips(torch.utils.data.Dataset):
            seen = []

            def __len__(self):
                return 100

            def __getitem__(self, index):
                self.seen.append(numpy.ones(1 << 17))
                time.sleep(0.02)
                return torch.from_numpy(numpy.ones(4))

        if __name__ == "__main__":
            torch.multiprocessing.set_start_method("{start}")
            for clip in torch.utils.data.DataLoader(Clips(), batch_size=None, num_workers=1):
                clip.sum()
    """
    [finding] = shop.diagnose(program).report["findings"]
    assert (finding["cause"], finding["process"]) == ("retained", "worker")
    assert "seen[*]" in finding["holder"] and shop.line(finding["blame"]).startswith("self.seen.append")


def test_a_killed_worker_still_has_its_holder(shop):
    program = """
        import os, time, torch

        class Tiles(torch.utils.data.Dataset):
            seen = []

            def __len__(self):
                return 1000

            def __getitem__(self, index):
                self.seen.append(torch.ones(256, 1024))
                time.sleep(0.03)
                if index == 90:
                    os.kill(os.getpid(), 9)
                return torch.ones(2)

        if __name__ == "__main__":
            torch.multiprocessing.set_start_method("forkserver")
            for batch in torch.utils.data.DataLoader(Tiles(), num_workers=1):
                batch.sum()
    """
    done = shop.diagnose(program)
    finding = done.report["findings"][0]
    assert (done.report["ended"]["how"], finding["process"]) == ("killed", "worker")
    assert "seen[*]" in finding["holder"] and shop.line(finding["blame"]).startswith("self.seen.append")
    assert "not by the kernel's OOM killer" in done.report["notes"][0]["message"]


@pytest.mark.parametrize("leaks", [True, False])
def test_one_percent_an_epoch_on_seven_gib(shop, leaks):
    program = f"""
        import numpy, torch

        data, kept = numpy.ones(7 << 30, numpy.uint8), []
        model = torch.nn.Linear(64, 1)
        for epoch in range(8):
            for step in range(20):
                rows = data[: (7 << 30) // 2000].copy()
                model(torch.from_numpy(rows[:64]).float()).sum().backward()
                if {leaks}:
                    kept.append(rows)
    """
    report = shop.diagnose(program).report
    assert [finding["holder"] for finding in report["findings"]] == (["kept[*]"] if leaks else [])
    assert report["verdict"] == ("problem" if leaks else "healthy")
    if leaks:
        parts = {part["name"]: part["bytes"] for part in report["memories"][-1]["growth_parts"]}
        assert parts["NumPy arrays"] > 0.9 * sum(parts.values()) > 450 * MIB


def test_a_slice_answers_for_the_whole_array_or_tensor_that_it_borrows_from(shop):
    program = """
        import numpy, torch

        model, kept = torch.nn.Linear(8, 8), []
        subset = torch.from_numpy(numpy.ones((100_000, 250))[:100])
        for step in range(ROUNDS):
            model(subset[:4, :8].float()).sum().backward()
            clip = numpy.ones((1000, 500))
            KEEP
    """
    for rounds, keep, holder, blamed in [
        ("60", "kept.append(torch.from_numpy(clip[:2]))", "kept[*]", "kept.append"),
        ("60", "kept.append(torch.ones(1000, 1000)[:2])", "kept[*]", "kept.append"),
        ("30", "pass", "subset", "subset = "),
    ]:
        [finding] = shop.diagnose(program.replace("ROUNDS", rounds).replace("KEEP", keep)).report["findings"]
        assert (finding["cause"], finding["holder"]) == ("view", holder)
        assert shop.line(finding["blame"]).startswith(blamed) and finding["patch"]


def test_a_sparse_tensor_answers_for_its_values(shop):
    program = """
        import torch

        model, coo, csr = torch.nn.Linear(8, 8), [], []
        for step in range(40):
            model(torch.ones(4, 8)).sum().backward()
            coo.append(torch.sparse_coo_tensor([[0, 1]], torch.ones(2, 400_000), (9, 400_000)))
            csr.append(torch.sparse_csr_tensor([0, 1], [0], torch.ones(1, 600_000), (1, 9, 600_000)))
    """
    findings = shop.diagnose(program).report["findings"]
    assert [(each["cause"], each["holder"]) for each in findings] == [
        ("retained", "coo[*]"),
        ("retained", "csr[*]"),
    ]


def test_arrays_that_are_made_and_freed_once_after_the_last_step_get_a_note(shop):
    program = """
        import numpy, torch

        model = torch.nn.Linear(8, 8)
        for step in range(24):
            model(torch.ones(4, 8)).sum().backward()
        print(numpy.ones(20 << 20).sum())
    """
    report = shop.diagnose(program).report
    assert report["verdict"] == "healthy"
    assert any("once held 160 MiB more" in note["message"] for note in report["notes"]), report["notes"]


def test_arrays_that_a_few_steps_make_and_free_are_a_spike(shop):
    program = """
        import numpy, torch

        model = torch.nn.Linear(8, 8)
        for step in range(24):
            model(torch.ones(4, 8)).sum().backward()
            if step % 10 == 9:
                total = numpy.MAKE((6000, 6000))[0].sum()
    """
    [finding] = shop.diagnose(program.replace("MAKE", "ones")).report["findings"]
    assert (finding["cause"], finding["memory"]) == ("spike", "host")
    assert shop.line(finding["blame"]).startswith("total = ")
    [finding] = shop.diagnose(program.replace("MAKE", "ones").replace("10 == 9", "20 == 19")).report[
        "findings"
    ]
    assert finding["cause"] == "spike"
    assert shop.diagnose(program.replace("MAKE", "empty")).report["verdict"] == "healthy"


RANKS = """
    import os, torch
    import torch.distributed as dist

    def train(rank):
        model, kept = torch.nn.Linear(8, 1024), []
        if dist.is_initialized():
            model = torch.nn.parallel.DistributedDataParallel(model)
        for step in range(100):
            output = model(torch.ones(256, 8))
            output.sum().backward()
            if rank in {leaking}:
                kept.append(output.detach())

    if __name__ == "__main__":
        {start}
"""


def test_only_the_leaking_rank_of_a_torchrun_is_accused(shop):
    start = "dist.init_process_group('gloo'); train(dist.get_rank()); dist.destroy_process_group()"
    shop.write("train.py", RANKS.format(leaking=[1], start=start))
    launch = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    launch += ["--local-addr=127.0.0.1", "train.py"]
    done = shop.whyoom("run", "--json", "report.json", "--", *launch, env={"GLOO_SOCKET_IFNAME": "lo"})
    report = json.loads((shop.folder / "report.json").read_text())
    assert done.returncode == 0, done.stderr
    assert [(finding["ranks"], finding["holder"]) for finding in report["findings"]] == [
        ([1], "train(): kept[*]")
    ]
    assert sorted(memory["rank"] for memory in report["memories"] if memory["name"] == "cpu") == [0, 1]
    assert "rank 1 stands out" in done.stderr


@pytest.mark.parametrize("launch", ["accelerate launch --cpu train.py", "sh job.sh"])
def test_other_launchers(shop, launch):
    shop.write("train.py", RANKS.format(leaking=[0], start="train(0)"))
    shop.write("job.sh", "python train.py && echo done\n")
    done = shop.whyoom("run", "--", *launch.split())
    assert done.returncode == 0 and "held by  train(): kept[*]" in done.stderr, done.stderr


def test_children_of_mp_spawn_have_ranks_and_one_finding(shop):
    report = shop.diagnose(
        RANKS.format(leaking=[0, 1], start="torch.multiprocessing.spawn(train, nprocs=2)")
    ).report
    assert [finding["ranks"] for finding in report["findings"]] == [[0, 1]]


def test_tasks_that_share_an_output_folder_are_merged(shop):
    shop.write("train.py", RANKS.format(leaking=[0, 1], start="train(int(os.environ['SLURM_PROCID']))"))
    task = "SLURM_NTASKS=2 SLURM_PROCID={} whyoom run --output shared train.py"
    shop.call("sh", "-c", f"{task.format(0)} & {task.format(1)}; wait")
    shop.whyoom("report", "shared", "--json", "report.json")
    report = json.loads((shop.folder / "report.json").read_text())
    assert [finding["ranks"] for finding in report["findings"]] == [[0, 1]]


def test_descriptors_running_out_is_a_finding_however_small(shop):
    program = """
        import resource, torch

        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        labels = []
        for batch in torch.utils.data.DataLoader(torch.ones(100, 512), num_workers=1):
            labels.append(batch)
    """
    finding = shop.diagnose(program).report["findings"][0]
    assert finding["holder"] == "labels[*]" and "file descriptor" in " ".join(finding["details"])


def test_closed_figures_are_garbage_and_no_leak_of_their_library(shop):
    program = """
    import gc, io, matplotlib, torch
    matplotlib.use("Agg")
    import matplotlib.pyplot as plt

    gc.disable()
    model = torch.nn.Linear(4, 4)
    for step in range(24):
        model(torch.ones(4)).sum().backward()
        figure = plt.figure(figsize=(10, 10))
        figure.savefig(io.BytesIO(), format="raw")
        plt.close(figure)
    """
    [finding] = shop.diagnose(program).report["findings"]
    assert finding["cause"] == "cycle" and "closed figures" in finding["holder"]
    assert "+    gc.collect()" in finding["patch"]
