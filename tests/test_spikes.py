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
