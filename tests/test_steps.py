"""A step is what the user would count, in loops of many styles."""

import json
import textwrap

import pytest

SETTING = """
import asyncio, itertools, threading, torch, tqdm
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

model, critic = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1)
adam, sgd_optimizer = torch.optim.Adam(model.parameters()), torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.ones(2, 4)
xs = list(torch.ones(12, 2, 4))
loader = DataLoader(TensorDataset(torch.ones(20, 4)), batch_size=2, shuffle=True)

class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*[model] * 12)

    def forward(self, x):
        return self.layers(x)

    def generate(self, x):
        for _ in range(20):
            x = model(x) + 1
        return x

class Samples:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return model(torch.ones(4)).detach()

class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.ParameterList([nn.Parameter(torch.ones(4) * 2) for _ in range(30)])

def train(x):
    model(x).sum().backward()
    adam.step()

shared = Shared()
"""

# Each program, with the kind, steps and epochs of the loops that are counted.
PROGRAMS = {
    "epochs that allocate nothing": (
        """
        for epoch in range(3):
            for item in xs:
                train(item)
        """,
        [("training", 36, 3)],
    ),
    "a task for each request": (
        """
        async def handle(request):
            return model(request + 1).sum().item()

        async def serve():
            for _ in range(40):
                await asyncio.create_task(handle(torch.ones(2, 4)))

        asyncio.run(serve())
        """,
        [("evaluation", 40, 1)],
    ),
    "a loss that maps a function over its classes": (
        """
        def loss_of(output):
            parts = list(map(lambda column: (output[:, column] * 2).sum(), range(4)))
            return torch.stack(parts).sum()

        for (batch,) in tqdm.tqdm(iter(loader), disable=None):
            loss_of(model(batch)).backward()
            adam.step()
        """,
        [("training", 10, 1)],
    ),
    "short passes through a search of varying depth": (
        """
        def search(depth):
            return search(depth - 1) if depth else model(x).exp()

        def choose(move):
            for index in range(4):
                search((index + move) % 3)

        def play():
            move = 0
            while move < 30:
                choose(move)
                move += 1

        play()
        """,
        [("evaluation", 120, 30)],
    ),
    "one name for both loops": (
        """
        for _ in range(2):
            for _ in range(24):
                train(x)
        """,
        [("training", 48, 2)],
    ),
    "progress bar and early exit": (
        """
        for epoch in range(3):
            for index, (batch,) in enumerate(tqdm.tqdm(loader, disable=None)):
                if index == 7:
                    break
                train(batch)
        """,
        [("training", 21, 3)],
    ),
    "accumulation, with validation now and then": (
        """
        for iteration in range(10):
            if iteration % 5 == 0:
                for item in xs:
                    model(item).sum()
            for micro in range(4):
                model(x).sum().backward()
            adam.step()
        """,
        [("evaluation", 24, 2), ("training", 10, 1)],
    ),
    "accumulation for an optimizer that allocates nothing": (
        """
        for iteration in range(10):
            for micro in range(4):
                model(x).sum().backward()
            sgd_optimizer.step()
        """,
        [("training", 10, 1)],
    ),
    "one update for each epoch": (
        """
        for epoch in range(3):
            for (batch,) in loader:
                model(batch).sum().backward()
            adam.step()
        """,
        [("training", 30, 3)],
    ),
    "a critic": (
        """
        for iteration in range(20):
            for _ in range(5):
                critic(x).sum().backward()
            train(x)
        """,
        [("training", 20, 1)],
    ),
    "an attack on each batch": (
        """
        for (batch,) in loader:
            for _ in range(7):
                critic(batch).sum().backward()
        """,
        [("training", 10, 1)],
    ),
    "a sequence": (
        """
        for iteration in range(9):
            state = x
            for item in xs:
                state = model(state + item)
            state.sum().backward()
        """,
        [("training", 9, 1)],
    ),
    "turns that allocate nothing": (
        """
        for step in range(1000):
            if step > 100 and step % 3 == 0:
                train(x)
        """,
        [("training", 1000, 1)],
    ),
    "shared weights": ("for _ in range(3):\n    shared(x)", [("evaluation", 3, 1)]),
    "shared weights, over items": ("for item in xs:\n    shared(item)", [("evaluation", 12, 1)]),
    "one object for every turn": ("for item in [x] * 9:\n    model(item)", [("evaluation", 9, 1)]),
    "no variable": ("{index: model(item) for index, item in enumerate(xs)}", [("evaluation", 12, 1)]),
    "layers": (
        """
        for item in xs:
            for layer in (model, critic):
                item = layer(item)
        """,
        [("evaluation", 12, 1)],
    ),
    "tokens": ("for item in xs:\n    shared.generate(item)", [("evaluation", 12, 1)]),
    "tokens alone": ("shared.generate(x)", []),
    "a generator of outputs": (
        """
        def outputs():
            for item in xs:
                yield model(item)
        for output in outputs():
            critic(output).sum()
        """,
        [("evaluation", 12, 1)],
    ),
    "samples": ("for batch in DataLoader(Samples(), batch_size=8):\n    pass", [("data", 5, 1)]),
    "a collate function, and no variable": (
        """
        for batch in DataLoader(Samples(), batch_size=8, collate_fn=lambda samples: torch.stack(samples)):
            del batch
        """,
        [("data", 5, 1)],
    ),
    "a tensor made in the header": (
        "for index, item in enumerate(torch.ones(9, 4)):\n    model(item)",
        [("evaluation", 9, 1)],
    ),
    "a loader made in the header": (
        "for item in DataLoader(torch.ones(18, 4), batch_size=2):\n    train(item)",
        [("training", 9, 1)],
    ),
    "a call that repeats itself, after a batch of samples": (
        """
        batches = iter(DataLoader(Samples(), batch_size=8))
        while (batch := next(batches, None)) is not None:
            shared(batch)
        """,
        [("evaluation", 5, 1)],
    ),
    "helpers with loops of their own": (
        """
        done = 0
        while done < 9:
            train(x)
            torch.nn.utils.clip_grad_norm_(shared.parameters(), 1.0, foreach=False)
            list(map(lambda item: item * 2 + 1, xs))
            done += 1
        """,
        [("training", 9, 1)],
    ),
    "a comprehension with one allocation": ("[critic(item) for item in xs]", [("evaluation", 12, 1)]),
    "a comprehension over a loader": ("[batch for batch in loader]", [("data", 10, 1)]),
    "an endless loader": (
        """
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        for step in range(25):
            train(*next(batches))
        """,
        [("training", 25, 1)],
    ),
    "a thread for each request": (
        """
        for item in xs:
            thread = threading.Thread(target=model, args=(item,))
            thread.start()
            thread.join()
        """,
        [("evaluation", 12, 12)],
    ),
    "a transform that blurs with a layer": (
        """
        from torchvision.transforms import Compose

        blur = nn.Linear(4, 4).requires_grad_(False)
        augment = Compose([lambda x: blur(x)])
        views = [augment(torch.ones(2, 4)) for _ in range(40)]
        for view in views[:8]:
            train(view)
        """,
        [("training", 8, 1)],
    ),
    "building": ("Blocks()\nlayers = [nn.Linear(4, 4) for _ in range(30)]", []),
    "plain": ("for step in range(50):\n    torch.ones(3)", [("plain", 50, 1)]),
    "preparation, then training": (
        """
        data = [torch.ones(2, 4) * n for n in range(40)]
        for item in data[:8]:
            train(item)
        """,
        [("training", 8, 1)],
    ),
}

WATCH_EACH = """
import json, pathlib, runpy, whyoom

found = {}
for path in sorted(pathlib.Path().glob("program_*.py")):
    setting = runpy.run_path("setting.py")
    with whyoom.watch() as watched:
        runpy.run_path(str(path), setting)
    report = watched.report.to_dict()
    found[path.stem] = [(loop["kind"], loop["steps"], loop["epochs"]) for loop in report["loops"]]
    assert report["ended"]["step"] == sum(loop["steps"] for loop in report["loops"])
print(json.dumps(found))
"""


@pytest.mark.versions
def test_loops_are_counted_as_a_user_would(shop):
    """A loop's variable is read in one way in a module and in another in a function."""
    shop.write("setting.py", SETTING)
    names, expected = {}, {}
    for number, (name, (text, loops)) in enumerate(PROGRAMS.items()):
        text = textwrap.dedent(text)
        in_function = f"def main():\n{textwrap.indent(text, '    ')}\nmain()\n"
        for scope, program in [("module", text), ("function", in_function)]:
            names[shop.write(f"program_{number}_{scope}.py", program).stem] = (name, scope)
            expected[name, scope] = loops
    shop.write("watch_each.py", WATCH_EACH)
    done = shop.call("python", "watch_each.py")
    assert done.returncode == 0, done.stderr
    found = {names[stem]: [tuple(loop) for loop in loops] for stem, loops in json.loads(done.stdout).items()}
    assert found.keys() == expected.keys()
    assert {key: loops for key, loops in found.items() if loops != expected[key]} == {}


def test_steps_does_not_stop_in_start_up_or_within_a_batch(shop):
    program = """
        import torch
        from torch.utils.data import DataLoader
        from torchvision import datasets, transforms

        table = [torch.ones(1 << 19) * n for n in range(30)]
        steps = [transforms.ToTensor(), transforms.Normalize((0.5,), (0.5,))]
        data = datasets.FakeData(32 * 30, (1, 28, 28), 10, transforms.Compose(steps))
        model, kept = torch.nn.Linear(784, 16384), []
        for images, _ in DataLoader(data, batch_size=32):
            images.mean()
        for images, _ in DataLoader(data, batch_size=32):
            output = model(images.flatten(1))
            output.mean().backward()
            kept.append(output.detach())
            print("batch")
    """
    done = shop.diagnose(program, "--steps", "20")
    assert done.stdout.count("batch") == 20
    assert [(loop["kind"], loop["steps"]) for loop in done.report["loops"]] == [
        ("data", 30),
        ("training", 20),
    ]
    (finding,) = done.report["findings"]
    assert (finding["holder"], finding["bytes_per_step"]) == ("kept[*]", 2 << 20)


def test_steps_stops_a_plain_loop_that_nothing_follows(shop):
    done = shop.diagnose("import torch\nfor n in range(10**9):\n    torch.ones(3) + 1", "--steps", "40")
    assert done.report["ended"] == {"how": "stopped", "step": 40}
