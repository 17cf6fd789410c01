"""Rare passes that need far more than a step, in the forms that hide them."""

MODEL = """
    import statistics, torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(*[torch.nn.Conv1d(16, 16, 1) for _ in range(24)])

        def forward(self, x):
            self.features = self.layers(x)
            return self.features.mean(2)

    model = Net()
"""


def test_a_pass_whose_history_the_model_keeps_until_its_next_call(shop):
    loop = """
    for step in range(40):
        model(torch.ones(2, 16, 512)).sum().backward()
        if step % 20 == 12:
            model.eval()
            labels = model(torch.ones(128, 16, 512)).argmax(1)
            model.train()
    """
    (finding,) = shop.diagnose(MODEL + loop).report["findings"]
    assert finding["cause"] == "spike" and shop.line(finding["blame"]).startswith("labels = ")
    assert "no_grad" in finding["patch"]


def test_a_batch_that_the_model_enlarges_is_blamed_inside_it(shop):
    program = """
    import torch

    class Ranker(torch.nn.Module):
        def __init__(self):
            super().__init__()
            layers = torch.nn.Linear(2, 512), torch.nn.ReLU(), torch.nn.Linear(512, 1)
            self.layers = torch.nn.Sequential(*layers)
            self.calls = 0

        @torch.no_grad()
        def coverage(self, users):
            scores = self(torch.cartesian_prod(users, torch.arange(4096.0)))
            return scores.max().item()

        def forward(self, x):
            if torch.is_grad_enabled():
                self.calls += 1
                if self.calls % 15 == 0:
                    self.coverage(x[:8, 0])
            return self.layers(x)

    model = Ranker()
    for step in range(50):
        model(torch.ones(256, 2)).sum().backward()
    """
    (finding,) = shop.diagnose(program).report["findings"]
    assert finding["cause"] == "spike" and shop.line(finding["blame"]).startswith("scores = ")
    assert ".split(256)" in finding["patch"]


def test_a_large_picture_gets_no_patch_where_one_layer_is_a_spike_by_itself(shop):
    program = """
    import torch
    from torch import nn

    widths = [(1, 8), (8, 8), (8, 8), (8, 8), (8, 24)]
    model = nn.Sequential(*[nn.Sequential(nn.Linear(*each), nn.Tanh()) for each in widths])

    def preview():
        model.eval()
        picture = model(torch.ones(1, 800, 800, 1))
        model.train()
        return picture.mean().item()

    for step in range(50):
        model(torch.ones(2, 16, 16, 1)).sum().backward()
        if step % 15 == 14:
            preview()
    """
    (finding,) = shop.diagnose(program).report["findings"]
    assert shop.line(finding["blame"]).startswith("picture = ")
    assert finding["patch"] is None and "smaller batches or crops" in finding["advice"]


def test_a_rare_branch_gets_no_patch_where_one_layer_is_a_spike_by_itself(shop):
    program = """
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder = nn.Sequential(*[nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3)])

        def forward(self, x, step):
            if step % 15 == 14:
                used = self.decoder(x.repeat(20_000, 1, 1)).argmax(0)
                print(used.unique().numel())
            return self.decoder(x)

    model = Net()
    for step in range(50):
        model(torch.ones(64, 8), step).sum().backward()
    """
    (finding,) = shop.diagnose(program).report["findings"]
    assert shop.line(finding["blame"]).startswith("used = ")
    assert finding["patch"] is None and "smaller batches or crops" in finding["advice"]


def test_a_spike_is_blamed_though_its_highest_peak_is_in_the_first_step(shop):
    program = """
    import torch

    model, warm_up = torch.nn.Linear(1, 512), torch.ones(1 << 18)
    for step in range(41):
        model(torch.ones(8, 1)).sum().backward()
        if step % 20 == 0:
            with torch.no_grad():
                highest = model(torch.ones(60_000, 1)).max().item()
        warm_up = None
    """
    (finding,) = shop.diagnose(program).report["findings"]
    assert shop.line(finding["blame"]).startswith("highest = ")


def test_a_lazy_evaluation_that_the_standard_library_runs(shop):
    loop = """
    def error(layers, x):
        predicted = layers(x)
        return predicted.mean().item()

    def errors():
        with torch.no_grad():
            return map(error, [model.layers], [torch.ones(2, 16, 32768)])

    for step in range(40):
        model(torch.ones(2, 16, 512)).sum().backward()
        if step % 20 == 12:
            print(statistics.fmean(errors()))
    """
    (finding,) = shop.diagnose(MODEL + loop).report["findings"]
    assert finding["cause"] == "spike" and "+    with torch.no_grad():" in finding["patch"]


def test_a_long_sample_is_blamed_where_the_model_gets_it_and_not_in_a_layer(shop):
    loop = """
    samples = [torch.ones(2, 16, 32768 if index == 12 else 512) for index in range(30)]
    for sample in samples:
        out = model(sample)
        out.sum().backward()
        model.features = out = None
    """
    (finding,) = shop.diagnose(MODEL + loop).report["findings"]
    assert (finding["cause"], shop.line(finding["blame"])) == ("spike", "out = model(sample)")


def test_a_rare_branch_in_a_loops_first_step_is_no_large_input(shop):
    loop = """
    class Probed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls = torch.nn.BatchNorm1d(16), 0

        def forward(self, x):
            x = self.norm(x)
            self.calls += 1
            if self.calls == 21:
                spread = (x[0].T[:, None] - x[0].T[None]).norm(dim=2).mean()
            return x

    model = Probed()
    for step in range(20):
        model(torch.ones(2, 16, 1400)).sum().backward()
    with torch.no_grad():
        for step in range(12):
            model(torch.ones(2, 16, 1400))
    """
    (finding,) = shop.diagnose(MODEL + loop).report["findings"]
    assert finding["cause"] == "spike" and shop.line(finding["blame"]).startswith("spread = ")


def test_a_passing_array_neither_hides_a_leak_nor_is_blamed_for_it(shop):
    program = """
        import numpy, time, torch

        model, log = torch.nn.Linear(8, 2), []
        for step in range(120):
            if step in (40, 46):
                held_out = numpy.ones(80 << 20, "uint8") if step == 40 else None
            model(torch.ones(4, 8)).sum().backward()
            log.append(numpy.ones(1 << 20, "uint8"))
            time.sleep(0.01)
    """
    assert [finding["holder"] for finding in shop.diagnose(program).report["findings"]] == ["log[*]"]


def test_a_long_sample_is_blamed_where_it_is_loaded_though_that_is_a_step_ahead(shop):
    program = """
    import itertools, torch

    class Texts(torch.utils.data.Dataset):
        def __len__(self):
            return 30

        def __getitem__(self, index):
            return torch.ones(4000 if index == 17 else 40, 8)

    model = torch.nn.Linear(8, 4096)
    for batch, upcoming in itertools.pairwise(torch.utils.data.DataLoader(Texts())):
        model(batch).tanh().sum().backward()
    """
    [finding] = shop.diagnose(program).report["findings"]
    assert finding["cause"] == "spike" and "4000" in shop.line(finding["blame"])


def test_a_rare_line_that_enlarges_the_input_is_blamed(shop):
    program = """
    import torch

    model = torch.nn.Conv1d(8, 2048, 1)
    for step in range(30):
        batch = torch.ones(2, 8, 64)
        if step % 10 == 9:
            batch = torch.nn.functional.interpolate(batch, scale_factor=50)
        model(batch).tanh().sum().backward()
    """
    [finding] = shop.diagnose(program).report["findings"]
    assert finding["cause"] == "spike" and "interpolate" in shop.line(finding["blame"])


def test_a_rare_branch_is_blamed_though_the_usual_lines_make_the_input_from_it(shop):
    program = """
    import torch

    def tiled(points):
        return torch.cat([points + shift for shift in range(12)])

    model = torch.nn.Linear(3, 512)
    for step in range(30):
        points = torch.ones(24, 3)
        if step == 20:
            points = tiled(points)
        pairs = points[:, None] - points[None]
        model(pairs).tanh().sum().backward()
    """
    [finding] = shop.diagnose(program).report["findings"]
    assert (finding["cause"], shop.line(finding["blame"])) == ("spike", "points = tiled(points)")
