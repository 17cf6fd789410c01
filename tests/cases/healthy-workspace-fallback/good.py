import torch

free = torch.cuda.mem_get_info()[0]
ballast = torch.empty(free - (4 << 30), dtype=torch.uint8, device="cuda")
conv = torch.nn.Conv2d(64, 64, 3, padding=1).cuda()
with torch.no_grad():
    for step in range(40):
        images = torch.randn(80, 64, 256, 256 + step % 20, device="cuda")
        features = conv(images)
        score = features.mean()
        del images, features
