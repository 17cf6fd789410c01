"""What one training loop leaves behind while the next one runs."""

PROGRAM = """
    import abc
    import torch

    class Pretrainer(abc.ABC):
        def train(self):
            self.judge = torch.nn.Linear(2048, 2048)
            self.optimizer = torch.optim.Adam(self.judge.parameters())
            for _ in range(12):
                self.learn(torch.ones(4, 2048))

        def learn(self, x):
            self.optimizer.zero_grad()
            self.judge(x).sum().backward()
            self.optimizer.step()

    class Method:
        def __init__(self):
            self.pretrainer = Pretrainer()

    method = Method()
    method.pretrainer.train()
    head = torch.nn.Linear(2048, 2)
    for _ in range(24):
        x = torch.ones(4, 2048)
        head(x).sum().backward()
"""


def test_a_helpers_finished_model_is_stale_though_the_next_stage_is_smaller(shop):
    [finding] = shop.diagnose(PROGRAM).report["findings"]
    assert finding["cause"] == "stale"
    assert "self.judge = " in shop.line(finding["blame"])
    assert "del self.judge, self.optimizer" in finding["patch"]


def test_a_model_that_is_still_run_gets_only_a_note_on_its_training_state(shop):
    used = "with torch.no_grad():\n            x = method.pretrainer.judge(x)\n        head(x)"
    report = shop.diagnose(PROGRAM.replace("head(x)", used)).report
    assert report["verdict"] == "healthy"
    assert any("48 MiB of gradients and optimizer state" in note["message"] for note in report["notes"])


def test_gradients_that_are_zeroed_in_place_are_not_left_behind(shop):
    program = PROGRAM.replace("zero_grad()", "zero_grad(set_to_none=False)")
    report = shop.diagnose(program.replace("head(x).sum().backward()", "method.pretrainer.learn(x)")).report
    assert report["verdict"] == "healthy"
    assert not any("optimizer state" in note["message"] for note in report["notes"])
