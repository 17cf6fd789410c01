"""Holders of unusual shapes are found, once, and named as a person would name them."""

import pytest

pytestmark = pytest.mark.versions

START = """
    import torch

    model = torch.nn.Linear(8, 256)

    def make():
        return model(torch.ones(256, 8)).detach()
"""


def test_a_tree_and_a_buffer_that_grow_are_holders(shop):
    program = """
    import io, numpy

    class Both:
        def __init__(self, *parts):
            self.parts = list(parts)

    tree, buffer = Both(), io.BytesIO()
    for step in range(100):
        make()
        tree = Both(tree, numpy.ones(1 << 17))
        buffer.write(b"x" * (1 << 20))
    """
    findings = {it["holder"]: it for it in shop.diagnose(START + program).report["findings"]}
    assert {holder: it["cause"] for holder, it in findings.items()} == {
        "tree.parts[*]": "retained",
        "buffer": "retained",
    }
    assert findings["buffer"]["blame_basis"] == "observed"


def test_one_name_twice_on_a_path_and_a_retained_gradient_are_followed(shop):
    program = """
    class Inner:
        kept = None

    class Outer:
        pass

    block = Outer()
    block.attention = Outer()
    block.attention.attention = Inner()
    block.attention.attention.kept = []
    weight = torch.ones(1 << 17, requires_grad=True)
    for step in range(100):
        hidden = weight * 2
        hidden.retain_grad()
        block.attention.attention.kept.append(hidden)
        hidden.sum().backward()
    """
    (finding,) = shop.diagnose(START + program).report["findings"]
    assert finding["holder"].startswith("block.attention.attention.kept[*]")
    assert finding["blame_basis"] == "observed"


def test_a_copy_that_contains_the_last_copy_is_a_leak(shop):
    program = """
    import copy

    model.table = torch.ones(1 << 19)
    for step in range(40):
        make()
        model.backup = copy.deepcopy(model)
    """
    (finding,) = shop.diagnose(START + program).report["findings"]
    assert (finding["holder"], shop.line(finding["blame"])) == (
        "model.backup.table",
        "model.backup = copy.deepcopy(model)",
    )


def test_a_loops_variable_over_the_holder_is_no_second_leak(shop):
    program = """
        totals = {}
        for step in range(80):
            totals[step % 2] = totals.get(step % 2, 0) + model(torch.ones(1024, 8)).exp().mean()
            if step % 8 == 7:
                for total in totals.values():
                    print(total.item())
    """
    [finding] = shop.diagnose(START + program.replace("\n        ", "\n    ")).report["findings"]
    assert "totals" in finding["holder"] and finding["blame_basis"] == "observed"


def test_a_chain_of_rare_copies_is_a_leak_across_training_loops(shop):
    program = """
    import copy

    def train(step):
        model(torch.ones(8)).sum().backward()
        if step % 10 == 0:
            model.target = copy.deepcopy(model)

    model.table = torch.ones(1 << 22)
    for step in range(12):
        train(step)
    for step in range(12, 42):
        train(step)
    for step in range(42, 52):
        train(step)
    """
    (finding,) = shop.diagnose(START + program).report["findings"]
    assert shop.line(finding["blame"]) == "model.target = copy.deepcopy(model)"


def test_a_few_files_in_a_cache_are_its_items_and_not_its_fields(shop):
    program = """
    decoded = {}
    for name in "abcdefghijklmnopqrst":
        model(torch.ones(8)).sum().backward()
        decoded[f"photos/{name}.jpg"] = torch.ones(1 << 20)
    """
    (finding,) = shop.diagnose(START + program).report["findings"]
    assert (finding["holder"], finding["blame_basis"]) == ("decoded[*]", "observed")
