"""What one training loop leaves behind while the next one runs."""

import pytest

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


def test_a_finished_stage_is_stale_though_the_next_trains_in_the_same_function(shop):
    program = """
        import torch

        class Stage:
            def __init__(self, outputs):
                self.net = torch.nn.Linear(2048, outputs)
                self.optimizer = torch.optim.Adam(self.net.parameters())

            def fit(self, steps):
                for _ in range(steps):
                    self.optimizer.zero_grad()
                    self.net(torch.ones(4, 2048)).sum().backward()
                    self.optimizer.step()

        class Pipeline:
            def compress(self):
                self.first = Stage(2048)
                self.first.fit(12)

            def run(self):
                self.compress()
                self.second = Stage(1024)
                self.second.fit(24)

        Pipeline().run()
    """
    [finding] = shop.diagnose(program).report["findings"]
    assert (finding["cause"], finding["holder"]) == ("stale", "run(): self.first")
    assert "del self.first" in finding["patch"]


def test_a_model_that_is_still_run_gets_only_a_note_on_its_training_state(shop):
    used = "with torch.no_grad():\n            x = method.pretrainer.judge(x)\n        head(x)"
    report = shop.diagnose(PROGRAM.replace("head(x)", used)).report
    assert report["verdict"] == "healthy"
    assert any("48 MiB of gradients and optimizer state" in note["message"] for note in report["notes"])


def test_an_idle_optimizer_gets_that_note_though_its_gradients_are_gone(shop):
    used = "with torch.no_grad():\n            x = method.pretrainer.judge(x)\n        head(x)"
    program = PROGRAM.replace("head(x)", used).replace(
        "head = ", "method.pretrainer.judge.zero_grad()\n    head = "
    )
    report = shop.diagnose(program).report
    assert any("32 MiB of gradients and optimizer state" in note["message"] for note in report["notes"])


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


@pytest.mark.parametrize(("fitting", "found"), [("float(table.sum())", ["counts"]), ("self.keep(table)", [])])
def test_an_array_that_set_up_handed_on_is_stale_unless_it_was_kept(shop, fitting, found):
    program = f"""
        import numpy as np, torch

        class Scaler:
            def keep(self, table):
                self.rows = table[1:]
                return 1.0

            def fit(self, table):
                return {fitting}

        counts, scaler = np.ones((8192, 4096)), Scaler()
        scale, model = scaler.fit(counts), torch.nn.Linear(8, 8)
        for _ in range(12):
            model(torch.ones(8) / scale).sum().backward()
    """
    report = shop.diagnose(program).report
    assert [it["holder"] for it in report["findings"] + report["notes"]] == found


def test_a_finished_model_is_found_behind_its_last_loss(shop):
    program = """
        import torch

        def pretrain():
            model = torch.nn.Linear(2048, 4096)
            for _ in range(12):
                loss = model(torch.ones(2048)).sum()
                loss.backward()
            return {"loss": loss}

        result, head = pretrain(), torch.nn.Linear(8, 8)
        for _ in range(60):
            head(torch.ones(8)).sum().backward()
        print(result)
    """
    [finding] = shop.diagnose(program).report["findings"]
    assert (finding["cause"], finding["holder"]) == ("stale", 'result["loss"]')
    assert '+    return {"loss": loss.detach()}' in finding["patch"]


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


@pytest.mark.parametrize(("warm_up", "found"), [(5, ["teacher"]), (50, [])])
def test_a_teacher_is_stale_once_the_steps_that_read_it_are_long_over(shop, warm_up, found):
    program = f"""
        import torch

        teacher = torch.nn.Sequential(torch.nn.Linear(8, 4096), torch.nn.Linear(4096, 4096))
        model = torch.nn.Linear(8, 4096)
        for step in range(60):
            loss = model(torch.ones(8))
            if step < {warm_up}:
                loss = loss - teacher(torch.ones(8)).detach()
            loss.sum().backward()
    """
    assert [it["holder"].split("[")[0] for it in shop.diagnose(program).report["findings"]] == found


def test_a_loop_of_a_few_milliseconds_is_not_over_before_its_census(shop):
    done = shop.diagnose(
        """
        import torch

        def main():
            torch.save({"weights": torch.ones(16, 1024, 1024)}, "saved.pt")
            checkpoint = torch.load("saved.pt")
            model = torch.nn.Embedding(8, 8)
            model.weight.data.copy_(checkpoint["weights"][0, :8, :8])
            with torch.no_grad():
                for step in range(30):
                    print(model(torch.tensor([step % 8])).shape)

        main()
        """
    )
    (finding,) = done.report["findings"]
    assert (finding["cause"], finding["holder"]) == ("stale", "main(): checkpoint")


@pytest.mark.parametrize(
    ("registration", "root"),
    [
        ("signal.signal(signal.SIGUSR1, lambda *_: print(table))", "signal"),
        ("atexit.register(id, table)", "atexit"),
    ],
)
def test_a_finished_model_that_only_a_handler_leads_to_is_stale(shop, registration, root):
    done = shop.diagnose(
        f"""
        import atexit, signal, torch

        def pretrain():
            table = torch.nn.Embedding(100_000, 128, sparse=True)
            {registration}
            for _ in range(12):
                table.zero_grad()
                table(torch.arange(8)).sum().backward()

        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        atexit.register(open("log", "w").close)
        pretrain()
        head = torch.nn.Linear(128, 2)
        for _ in range(24):
            head(torch.ones(4, 128)).sum().backward()
        """
    )
    (finding,) = done.report["findings"]
    assert finding["cause"] == "stale" and finding["holder"].startswith(root)
    assert shop.line(finding["blame"]) == registration


def test_a_history_that_piles_up_in_each_round_is_found_at_its_own_size(shop):
    done = shop.diagnose(
        """
        import torch

        model = torch.nn.Linear(8, 2)
        parent = torch.nn.Sequential(torch.nn.Conv2d(1, 16, 1), torch.nn.ReLU(), torch.nn.MaxPool2d(1))

        def train():
            drift = 0
            for _ in range(10):
                model(torch.ones(4, 8)).sum().backward()
                drift += parent(torch.ones(32, 1, 32, 32)).mean()

        for _ in range(2):
            train()
            train()
        """
    )
    (finding,) = done.report["findings"]
    assert (finding["cause"], finding["holder"]) == ("graph", "train(): drift")
    # Each step saves 2 MiB of results, 4 MiB of indices and its input.
    assert 50 < finding["bytes"] / 2**20 < 65


def test_a_tensor_from_numpy_is_weighed_against_the_other_tensors(shop):
    done = shop.diagnose(
        """
        import numpy, torch

        class Tagger:
            def __init__(self):
                self.net = torch.nn.Linear(256, 4)
                self.table = torch.from_numpy(numpy.ones((60_000, 256), "float32"))
                self.net.weight.data.copy_(self.table[:4])

        tagger = Tagger()
        for _ in range(12):
            tagger.net(torch.ones(4, 256)).sum().backward()
        """
    )
    (finding,) = done.report["findings"]
    assert (finding["cause"], finding["holder"]) == ("stale", "tagger.table")


def test_a_tensor_that_wraps_an_array_in_use_is_not_stale(shop):
    done = shop.diagnose(
        """
        import numpy, torch

        class Rows:
            def __init__(self):
                self.x = numpy.ones((70_000, 256), "float32")

        rows, model = Rows(), torch.nn.Linear(256, 4)
        everything = torch.from_numpy(rows.x)
        mean = everything.mean(0)
        for step in range(12):
            model(torch.tensor(rows.x[step]) - mean).sum().backward()
        """
    )
    assert done.report["verdict"] == "healthy"


def test_an_idle_model_is_found_though_its_layers_are_too_many_to_be_named(shop):
    program = """
        import collections, itertools, torch
        from torch import nn

        def build():
            names = map("".join, itertools.product("abcdefghij", repeat=3))
            return nn.Sequential(collections.OrderedDict((name, nn.Linear(128, 128)) for name in names))

        def size(model):
            return sum(weight.numel() for weight in model.parameters())

        class Planner:
            def __init__(self):
                self.full = build()
                with torch.no_grad():
                    print(self.full(torch.ones(1, 128)).shape, size(self.full))

        planner, model = Planner(), nn.Linear(256, 4)
        for _ in range(12):
            model(torch.ones(4, 256)).sum().backward()
    """
    (finding,) = shop.diagnose(program).report["findings"]
    assert (finding["cause"], finding["holder"]) == ("stale", "planner.full")


def test_what_only_the_first_step_reads_is_proved_by_the_steps_after_it(shop):
    program = """
        import torch

        def train():
            model = torch.nn.Linear(4096, 4096)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
            for step in range(16):
                optimizer.zero_grad()
                model(torch.ones(2, 4096)).sum().backward()
                optimizer.step()
                if step == 0:
                    print([name for name, it in model.named_parameters() if torch.equal(it, before[name])])

        train()
    """
    (finding,) = shop.diagnose(program, "--verify").report["findings"]
    assert "del before" in finding["patch"] and finding["verification"]["result"] == "fixed"


def test_an_attribute_that_set_up_gave_to_unknown_code_is_stale_if_nothing_kept_it(shop):
    program = """
        import torch

        class Field(torch.nn.Module):
            def forward(self, x):
                return self.layer(x)

            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(256, 4)
                self.probes = torch.ones(80_000, 256)
                with torch.no_grad():
                    self.layer.bias -= self(self.probes).median()

        models = {"coarse": Field(), "fine": Field()}
        for _ in range(12):
            models["fine"](torch.ones(4, 256)).sum().backward()
    """
    (finding,) = shop.diagnose(program).report["findings"]
    assert (finding["cause"], finding["holder"]) == ("stale", "models[*].probes")
    assert "del self.probes" in finding["patch"]


def test_what_set_up_made_is_named_if_it_is_most_of_the_peak_and_may_be_in_use(shop):
    program = """
        import torch

        model = torch.nn.Linear(256, 4)
        stages = [torch.ones(80_000, 256), torch.ones(64, 256)]
        for _ in range(12):
            model(stages[-1]).sum().backward()
    """
    done = shop.diagnose(program)
    (note,) = done.report["notes"]
    assert done.report["verdict"] == "healthy"
    assert note["message"].startswith("`stages[*]` keeps 78.1 MiB from before the steps"), done.stderr


def test_an_array_that_a_constructor_used_up_is_weighed_against_the_programs_data(shop):
    program = """
        import numpy as np, torch

        class Series:
            def __init__(self):
                self.windows = np.ones((9000, 1024))
                self.swing = float(self.windows.mean(axis=0).max())

        series, model = Series(), torch.nn.Linear(8, 8)
        for _ in range(12):
            model(torch.ones(4, 8) * series.swing).sum().backward()
    """
    (finding,) = shop.diagnose(program).report["findings"]
    assert (finding["cause"], finding["holder"]) == ("stale", "series.windows")
