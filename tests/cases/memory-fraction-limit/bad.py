import torch

torch.cuda.set_per_process_memory_fraction(0.1)
model = torch.nn.Linear(1024, 65536).cuda()
for _ in range(10):
    model(torch.randn(4096, 1024, device="cuda")).sum().backward()
