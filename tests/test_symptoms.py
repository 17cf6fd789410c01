"""Runs every command of the guide by symptom, on a program that has the symptom."""

import re
import shlex
from pathlib import Path

import pytest

GUIDE = (Path(__file__).parents[1] / "docs" / "symptoms.md").read_text()
SECTIONS = dict(section.split("\n", 1) for section in GUIDE.split("\n## ")[1:])

FILES = {
    "train.py": """
        import torch
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model, total = torch.nn.Linear(4, 4096).to(device), 0
        for _ in range(1000):
            total += model(torch.ones(256, 4, device=device)).tanh().mean()
    """,
    "validate_rarely.py": """
        import torch
        model = torch.nn.Linear(4, 4096).cuda()
        for epoch in range(20):
            model(torch.ones(64, 4, device="cuda")).sum().backward()
            if epoch == 14:
                model(torch.ones(100_000, 4, device="cuda"))
    """,
    "decode.py": """
        import torch
        class Clips(torch.utils.data.Dataset):
            decoded = []
            def __len__(self):
                return 60
            def __getitem__(self, index):
                self.decoded.append(b"x" * (2 << 20))
                return torch.ones(4)
        model = torch.nn.Linear(4, 4)
        for batch in torch.utils.data.DataLoader(Clips()):
            model(batch).sum().backward()
    """,
    "sized.py": """
        import sys, torch
        for _ in range(12):
            samples = torch.empty(int(sys.argv[2]), 10_700_000, dtype=torch.uint8, device="cuda")
            del samples
    """,
    "crash.log": """
        torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.53 GiB. GPU 0 has a total capacity of
        23.69 GiB of which 1.20 GiB is free. Of the allocated memory 21.90 GiB is allocated by PyTorch, and
        120.00 MiB is reserved by PyTorch but unallocated.
    """,
    "killed.log": "RuntimeError: DataLoader worker (pid 4711) is killed by signal: Killed.\n",
}

# For each section: a command to run first, and the exit status and some output of each of its own.
EXPECTED = {
    "GPU memory climbs": (None, [(0, "held by  total"), (0, "git apply")]),
    "Out of memory at the same epoch": (None, [(0, "1.53 GiB"), (1, "validate_rarely.py:6")]),
    "RAM climbs": (None, [(0, "decoded[*]"), (0, "data pipeline")]),
    "Killed": ("whyoom run decode.py", [(0, "worker"), (0, "decoded[*]")]),
    "Will it fit?": (None, [(0, "peak 82 MiB"), (0, "100")]),
}


@pytest.mark.parametrize("symptom", SECTIONS)
def test_the_commands_answer_the_symptom(shop, symptom):
    for name, text in FILES.items():
        shop.write(name, text)
    first, results = EXPECTED[symptom]
    if first:
        shop.call(*shlex.split(first))
    for command, (status, text) in zip(
        re.findall(r"^\$ (.*)", SECTIONS[symptom], re.M), results, strict=True
    ):
        done = shop.call(*shlex.split(command))
        assert (done.returncode, text in done.stdout + done.stderr) == (status, True), (
            done.stdout + done.stderr
        )


def test_a_hook_on_a_graph_node_that_closes_over_its_tensor_is_a_cycle(shop):
    program = """
        import torch

        model = torch.nn.Linear(8, 1024)

        def forward(x):
            hidden = model(x).tanh()

            def look(grads):
                (grads[0] * hidden.detach()).sum()

            hidden.grad_fn.register_prehook(look)
            return hidden.sum()

        for step in range(60):
            forward(torch.ones(256, 8)).backward()
    """
    [finding] = shop.diagnose(program).report["findings"]
    assert finding["cause"] == "cycle"
    assert "register_prehook" in shop.line(finding["blame"])
    assert "def look(grads, hidden=hidden.detach()):" in finding["patch"]
