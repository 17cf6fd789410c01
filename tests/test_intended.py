"""Growth that the program means, and leaks that look like it."""

import pytest


@pytest.mark.parametrize("keeping, found", [("pass", []), ("kept.append(model)", ["retained"])])
def test_a_sweep_over_ever_wider_models_leaks_only_if_it_keeps_them(shop, keeping, found):
    program = f"""
        import torch

        def fit(width):
            model = torch.nn.Sequential(*[torch.nn.Linear(width, width) for _ in range(3)])
            for _ in range(12):
                model(torch.ones(1, width)).sum().backward()
                model.zero_grad()
            {keeping}

        kept = []
        for width in range(256, 2304, 256):
            fit(width)
    """
    done = shop.diagnose(program)
    assert [finding["cause"] for finding in done.report["findings"]] == found, done.stderr


@pytest.mark.parametrize(
    "resizing, found",
    [
        ("torch.ones(32, side, 256)", []),
        ("torch.cat([self.images, torch.ones(32, 512, 256)], 1)", ["retained"]),
    ],
)
def test_data_that_is_made_anew_at_a_larger_size_is_no_leak(shop, resizing, found):
    program = f"""
        import torch

        class Data:
            def __init__(self):
                self.images = torch.ones(32, 1, 256)

            def resize(self, side):
                self.images = {resizing}

            def batches(self):
                for _ in range(10):
                    yield self.images[:24] + 1

        data, model = Data(), torch.nn.Linear(256, 1)
        for side in range(512, 4096, 512):
            data.resize(side)
            for images in data.batches():
                model(images[:, 0]).sum().backward()
    """
    done = shop.diagnose(program)
    assert [finding["cause"] for finding in done.report["findings"]] == found, done.stderr


@pytest.mark.parametrize("indent, found", [("", []), ("    ", ["retained"])])
def test_models_that_all_vote_at_the_end_are_an_ensemble(shop, indent, found):
    """Those that vote after every cycle would go on piling up."""
    program = f"""
        import copy, torch

        model, members, x = torch.nn.Linear(2048, 2048), [], torch.ones(2, 2048)
        for cycle in range(6):
            for _ in range(10):
                model(x).sum().backward()
                model.zero_grad()
            members.append(copy.deepcopy(model).requires_grad_(False))
        {indent}print(torch.stack([member(x) for member in members]).mean())
    """
    done = shop.diagnose(program)
    assert [finding["cause"] for finding in done.report["findings"]] == found, done.stderr
    assert ("as an ensemble" in str(done.report["notes"])) == (not found)


GROWING = {
    "a parameter": """
        for step in range(40):
            model.queue = nn.Parameter(torch.cat([torch.ones(512, 1024), model.queue]), requires_grad=False)
            train()
    """,
    "a generator's context": """
        def windows(context):
            for _ in range(40):
                context = torch.cat([context, torch.ones(512, 1024)])
                yield context

        for window in windows(torch.ones(1, 1024)):
            train()
    """,
    "closures that are called at the end": """
        deferred = []
        for step in range(40):
            deferred.append(lambda features=torch.ones(512, 1024): model(features).sum())
            train()
        print([call() for call in deferred][0])
    """,
}


@pytest.mark.parametrize("name", GROWING)
def test_growth_that_is_like_a_larger_model_a_larger_batch_or_an_ensemble_is_a_leak(shop, name):
    start = """
        import torch
        from torch import nn

        model = nn.Linear(1024, 1)
        model.queue = nn.Parameter(torch.ones(1, 1024), requires_grad=False)

        def train():
            model(torch.ones(2, 1024)).sum().backward()
    """
    done = shop.diagnose(start + GROWING[name])
    assert [finding["cause"] for finding in done.report["findings"]][:1] == ["retained"], done.stderr
