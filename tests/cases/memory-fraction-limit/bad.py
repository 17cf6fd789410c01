import torch

torch.cuda.set_per_process_memory_fraction(0.1)
model = torch.nn.Linear(1024, 65536).cuda()
# Its output takes an eighth of the card.
batch = torch.cuda.mem_get_info()[1] >> 21
for _ in range(10):
    model(torch.randn(batch, 1024, device="cuda")).sum().backward()
