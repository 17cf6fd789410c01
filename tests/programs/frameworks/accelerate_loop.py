import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset


def main(device, leak):
    accelerator = Accelerator(cpu=device == "cpu", gradient_accumulation_steps=2)
    model = torch.nn.Linear(4, 4096)
    loader = DataLoader(TensorDataset(torch.randn(8 * 128, 4)), batch_size=128)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01), loader)
    gathered = []
    for _ in range(3):
        for (inputs,) in loader:
            with accelerator.accumulate(model):
                outputs = model(inputs)
                accelerator.backward(outputs.square().mean())
                optimizer.step()
                optimizer.zero_grad()
            if leak:
                gathered.append(accelerator.gather(outputs.detach()))  # blame
