"""Other allocators, other makes of card, and what a cluster needs. The cases cover the rest.

The tests marked `card` run on the simulated GPU or, under `make gpu-check`, on the real one.
"""

import ctypes.util
import importlib.util
import json
import os
import sys
import textwrap
from pathlib import Path

import pytest
from test_cases import VARIANTS

CARD = [] if os.environ.get("WHYOOM_TEST_REAL_GPU") else ["--simulate-gpu", "4GiB"]
STAND_IN = Path(__file__).parent / "programs" / "stand_in_allocator.c"
TORCH = Path(importlib.util.find_spec("torch").origin).parent
MIB = 1 << 20


def build(shop, library, *arguments):
    shop.call("cc", "-shared", "-fPIC", "-o", library, *arguments, check=True)


def memory(report, name):
    return next(each for each in report["memories"] if each["name"] == name)


@pytest.mark.parametrize("make, name, capacity", [("hip", "cuda:0", 1024 * MIB), ("xpu", "xpu:0", None)])
def test_rocm_and_xpu_through_a_stand_in(shop, make, name, capacity):
    core = TORCH / "lib"
    build(shop, "libruntime.so", "-DRUNTIME", STAND_IN)
    folders = [f"-{flag}{folder}" for flag in ["L", "Wl,-rpath,"] for folder in [core, shop.folder]]
    build(shop, f"libc10_{make}.so", f"-D{make.upper()}", STAND_IN, *folders, "-lc10", "-lruntime")
    program = f"""
        import ctypes
        allocator = ctypes.CDLL("./libc10_{make}.so")
        import torch

        for step in range(100):
            if not allocator.allocate(ctypes.c_size_t(16 << 20)):
                raise RuntimeError("{make.upper()} out of memory")
    """
    done = shop.diagnose(program)
    [finding] = done.report["findings"]
    assert (finding["memory"], finding["bytes_per_step"]) == (name, 16 * MIB), done.stderr
    assert shop.line(finding["allocated_at"]).startswith("if not allocator.allocate")
    assert (done.report["oom"]["requested"], done.report["oom"]["capacity"]) == (16 * MIB, capacity)
    assert (memory(done.report, name)["peak"], done.report["gaps"]) == (1024 * MIB, [])


@pytest.mark.card
@pytest.mark.versions
def test_a_pluggable_gpu_allocator(shop):
    source = """
        #include <stddef.h>
        int cudaMalloc(void **, size_t), cudaFree(void *);
        void *take(size_t size) { void *block = 0; cudaMalloc(&block, size); return block; }
        void give_back(void *block) { cudaFree(block); }
    """
    build(shop, "plugged.so", shop.write("plugged.c", source))
    program = """
        import torch

        allocator = torch.cuda.memory.CUDAPluggableAllocator("./plugged.so", "take", "give_back")
        torch.cuda.memory.change_current_allocator(allocator)
        kept = []
        for step in range(60):
            batch = torch.ones(1 << 20, device="cuda")
            kept.append(batch * 2)
    """
    done = shop.diagnose(program, *CARD)
    [finding] = done.report["findings"]
    assert (finding["holder"], finding["bytes_per_step"]) == ("kept[*]", 4 * MIB), done.stderr
    assert (memory(done.report, "cuda:0")["peak"], done.returncode) == (61 * 4 * MIB, 0)


@pytest.mark.card
@pytest.mark.slow
@pytest.mark.parametrize("settings", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_other_gpu_backends_are_healthy_and_agree_with_pytorch(shop, settings):
    program = """
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(512, 2048), torch.nn.Linear(2048, 1)).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(40):
            batch = torch.ones(1024, 512).pin_memory()
            model(batch.cuda(non_blocking=True)).sum().backward()
            optimizer.step()
            torch.cuda.synchronize()
        print(torch.cuda.max_memory_allocated())
    """
    done = shop.diagnose(program, *CARD, env={"PYTORCH_CUDA_ALLOC_CONF": settings})
    assert (done.report["verdict"], done.report["ended"]["step"]) == ("healthy", 40), done.stderr
    # The driver's pool rounds each block up in its own way.
    assert memory(done.report, "cuda:0")["peak"] == pytest.approx(int(done.stdout), rel=0.05)
    assert memory(done.report, "pinned")["peak"] == 2 * 2 * MIB


@pytest.mark.card
def test_snapshots_know_pinned_memory_and_the_pools_of_graphs(shop):
    # A card's machine may have an older torch, whose snapshots lack pinned memory.
    has_pinned = "record_pinned_host_memory" in (TORCH / "cuda" / "memory.py").read_text()
    options = {"record_pinned_host_memory": True} if has_pinned else {}
    program = f"""
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(512, 8192), torch.nn.Linear(8192, 512)).cuda()
        tokens, graph, kept = torch.zeros(8192, 512, device="cuda"), torch.cuda.CUDAGraph(), []
        with torch.no_grad():
            model(tokens)
            with torch.cuda.graph(graph):
                scores = model(tokens)
            torch.cuda.memory._record_memory_history(stacks="python", **{options})
            for step in range(60):
                kept.append(model(tokens[:1024] + 1).to("cpu", non_blocking=True))
        torch.cuda.memory._dump_snapshot("memory.pickle")
    """
    live = shop.diagnose(program, *CARD, *["--allow-writes"] * bool(CARD))
    shop.whyoom("explain", "memory.pickle", "--json", "explained.json", check=True)
    reports = [live.report, json.loads((shop.folder / "explained.json").read_text())]
    for report in reports if has_pinned else [live.report]:
        [finding] = report["findings"]
        assert (finding["memory"], finding["bytes_per_step"]) == ("pinned", 2 * MIB)
        assert shop.line(finding["allocated_at"]).startswith("kept.append")
    for report in reports:
        parts = {part["name"]: part["bytes"] for part in memory(report, "cuda:0")["card_parts"]}
        assert parts["private pools"] >= 200 * MIB > parts["stranded cache"]


@pytest.mark.card
@pytest.mark.versions
def test_gpu_workspaces_are_neither_tensors_nor_a_part_of_their_lines_growth(shop):
    """cuBLAS keeps 32 MiB on Hopper, which is more than half of this leak."""
    program = """
        import torch

        model, kept = torch.nn.Linear(8, 512).cuda().requires_grad_(False), []
        for step in range(100):
            kept.append(model(torch.ones(256, 8, device="cuda")))
        torch.conv2d(torch.ones(8, 64, 128, 128, device="cuda"), torch.ones(64, 64, 3, 3, device="cuda"))
    """
    card = CARD and ["--simulate-gpu", "H100"]
    done = shop.diagnose(program, *card, env={"TORCH_CUBLAS_WORKSPACE_CACHE": "1"})
    [finding] = done.report["findings"]
    assert (finding["holder"], finding["bytes_per_step"]) == ("kept[*]", MIB // 2), done.stderr
    figures = memory(done.report, "cuda:0")
    parts = {part["name"]: part["bytes"] for part in figures["peak_parts"]}
    # What is kept, and the convolution's input and output.
    assert figures["peak"] - parts["workspaces"] == pytest.approx((50 + 32 + 31) * MIB, rel=0.02), done.stderr


@pytest.mark.card
@pytest.mark.slow
def test_a_guarded_rerun_starts_nccl_on_loopback(shop):
    program = """
        import os, torch, torch.distributed as dist

        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        kept = []
        for step in range(60):
            batch = torch.ones(1 << 20, device="cuda")
            dist.all_reduce(batch)
            kept.append(batch * 2)
        dist.destroy_process_group()
    """
    done = shop.diagnose(program, *CARD, "--verify")
    assert done.report["findings"][0]["verification"]["result"] == "fixed", done.stderr


def test_a_library_that_takes_the_card_is_named_with_its_setting(shop):
    """A stand-in for JAX's plug-in, with its file's name and its setting."""
    source = """
        #include <stdlib.h>
        int cudaMalloc(void **, size_t);
        void start(void) {
            void *pool;
            cudaMalloc(&pool, getenv("XLA_PYTHON_CLIENT_PREALLOCATE") ? 1ul << 20 : 3ul << 30);
        }
    """
    build(shop, "xla_cuda_plugin.so", shop.write("plugin.c", source))
    program = """
        import ctypes, torch

        ctypes.CDLL("./xla_cuda_plugin.so").start()
        for step in range(20):
            total = torch.ones(1 << 28, device="cuda").sum()
    """
    done = shop.diagnose(program, "--simulate-gpu", "4GiB", "--verify")
    [finding] = done.report["findings"]
    assert finding["summary"].endswith("most of it by this process"), done.stderr
    assert finding["settings"] == [{"name": "XLA_PYTHON_CLIENT_PREALLOCATE", "value": "false"}]
    assert finding["verification"]["result"] == "fixed" and "has loaded JAX" in done.stderr, done.stderr


def test_guards_put_nccl_on_loopback_whatever_the_user_chose(shop):
    shop.write("train.py", "import os; print(os.environ['NCCL_SOCKET_IFNAME'])")
    done = shop.whyoom("run", "--simulate-gpu", "1GiB", "train.py", env={"NCCL_SOCKET_IFNAME": "eth0"})
    assert done.stdout == "lo\n"


@pytest.mark.card
@pytest.mark.slow
@pytest.mark.parametrize("case", ["card-buffer-never-freed", "healthy-workspace-fallback"])
def test_a_borrowed_buffer_and_a_swallowed_failure_are_healthy(shop, case):
    """It lives long enough for a live report, which must not speak of a failure either."""
    program = VARIANTS[f"{case}-good-gpu"].program.read_text() + "import time; time.sleep(10)"
    done = shop.diagnose(program, *CARD)
    assert done.report["verdict"] == "healthy" and "ran out" not in done.stderr, done.stderr


@pytest.mark.slow
def test_a_neighbour_that_grows_is_not_blamed_on_the_program(shop):
    neighbour = """
        import ctypes, sys
        for line in sys.stdin:
            ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(32 << 20))
            print(flush=True)
    """
    shop.write("neighbour.py", "import torch; torch.ones(1, device='cuda')\n" + textwrap.dedent(neighbour))
    program = """
        import subprocess, sys, time, torch

        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with subprocess.Popen([sys.executable, "neighbour.py"], **pipes) as other:
            for step in range(60):
                total = torch.ones(1 << 20, device="cuda").sum()
                other.stdin.write(b"\\n"), other.stdout.readline(), time.sleep(0.02)
    """
    report = shop.diagnose(program, "--simulate-gpu", "4GiB").report
    assert (report["verdict"], report["findings"]) == ("inconclusive", [])
    assert report["gaps"] == [{"kind": "card-grows", "memory": "cuda:0"}]


@pytest.mark.slow
def test_tensors_on_an_unknown_device_are_a_gap(shop):
    program = """
        import torch, torch._lazy.ts_backend

        torch._lazy.ts_backend.init()
        model, elsewhere = torch.nn.Linear(8, 8), torch.ones(8, device="lazy")
        for step in range(200):
            model(torch.ones(4, 8)).sum().backward()
    """
    done = shop.diagnose(program)
    assert done.report["gaps"] == [{"kind": "other-device", "memory": None}]
    assert done.report["verdict"] == "inconclusive" and "`lazy` devices" in done.stderr


@pytest.mark.slow
def test_gpu_tensors_from_an_allocator_that_no_hook_saw_are_a_gap(shop):
    program = """
        import ctypes, torch, types

        block = ctypes.c_void_p()
        ctypes.CDLL(None).cudaMalloc(ctypes.byref(block), ctypes.c_size_t(4096))
        about = {"shape": (1024,), "typestr": "<f4", "data": (block.value, False), "version": 2}
        foreign = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=about), device="cuda")
        model = torch.nn.Linear(8, 8)
        for step in range(200):
            model(torch.ones(4, 8)).sum().backward()
    """
    done = shop.diagnose(program, "--simulate-gpu", "1GiB")
    assert done.report["verdict"] == "inconclusive" and "`cuda` devices" in done.stderr, done.stderr


def test_a_census_leaves_the_programs_own_madv_dontfork(shop):
    program = """
        import ctypes, mmap, pathlib, re, torch

        def marks():
            return len(re.findall(r"VmFlags:.* dc ", pathlib.Path("/proc/self/smaps").read_text()))

        registered, other, kept = torch.ones(4 << 20), torch.ones(4 << 20), []
        start = registered.data_ptr() + -registered.data_ptr() % mmap.PAGESIZE
        plain = marks()
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(8 << 20), mmap.MADV_DONTFORK)
        for step in range(100):
            kept.append(torch.ones(1 << 17))
        __import__("whyoom").top()
        print(marks() - plain)
    """
    done = shop.diagnose(program)
    assert (done.stdout, done.report["findings"][0]["holder"]) == ("1\n", "kept[*]")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jemalloc", "tcmalloc_minimal"])
def test_a_native_leak_gets_its_line_under_another_malloc(shop, name):
    if not (library := ctypes.util.find_library(name)):
        pytest.skip(f"needs lib{name}")
    variant = VARIANTS["genome-reads-c-strings-bad"]
    done = shop.diagnose(variant.program.read_text(), env={"LD_PRELOAD": library})
    [finding] = done.report["findings"]
    assert finding["cause"] == "native", done.stderr
    assert shop.line(finding["blame"]) in variant.expect["lines"]


def test_a_free_threaded_python_is_told_why_it_is_not_recorded(shop):
    shop.write("torch.py", "")
    done = shop.whyoom("run", "--", sys.executable, "-c", "import sys; sys.abiflags = 't'; import torch")
    assert done.returncode == 0 and "a free-threaded Python lays its objects out" in done.stderr
