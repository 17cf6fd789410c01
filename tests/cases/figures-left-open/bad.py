import matplotlib
import torch

matplotlib.use("agg")
import matplotlib.pyplot as plt  # noqa: E402

model = torch.nn.Linear(8, 8)
for step in range(30):
    curve = model(torch.randn(8)).detach()
    figure, axes = plt.subplots(figsize=(8, 6))
    axes.plot(curve.numpy())
    figure.canvas.draw()
