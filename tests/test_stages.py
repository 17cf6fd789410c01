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


def test_an_idle_recurrent_model_is_found_though_it_lists_its_weights_twice(shop):
    program = """
        import torch

        class Solver:
            def measure(self):
                self.spare = torch.nn.LSTM(1024, 1024, 2)
                with torch.no_grad():
                    self.spare(torch.ones(2, 1024))

        solver, model = Solver(), torch.nn.Linear(8, 8)
        solver.measure()
        for _ in range(12):
            model(torch.ones(8)).sum().backward()
    """
    [finding] = shop.diagnose(program).report["findings"]
    assert (finding["cause"], finding["holder"]) == ("stale", "solver.spare")


def test_an_array_from_before_the_loop_gets_a_note(shop):
    program = """
        import numpy as np, torch

        counts = np.ones((4096, 4096))
        scale, model = float(counts.sum()), torch.nn.Linear(8, 8)
        for _ in range(12):
            model(torch.ones(8) / scale).sum().backward()
    """
    report = shop.diagnose(program).report
    assert report["verdict"] == "healthy" and [note["holder"] for note in report["notes"]] == ["counts"]


def test_a_weight_is_named_by_its_model_and_not_its_optimizer(shop):
    program = """
        import torch

        model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(512, 512)))
        optimizer = torch.optim.Adam(model.parameters())

        def mask_gradient(weight):
            mask = torch.ones_like(weight)
            weight.register_hook(lambda grad: grad * mask)

        for _ in range(60):
            mask_gradient(model[0][0].weight)
            model(torch.ones(512)).sum().backward()
            optimizer.step()
    """
    assert shop.diagnose(program).report["findings"][0]["holder"].startswith("model[0][0].weight.")
