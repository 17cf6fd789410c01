"""Sixteen well-known models, each run in four ways. Prints a line of JSON with the peaks of each."""

import gc
import json
import sys
from collections.abc import Callable

import torch
from torch import nn
from torchvision import models

STEPS = 3
MODES = ["inference", "float32", "autocast", "channels last"]
# How to build each, and the shape of its batch.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "ResNet-18": (models.resnet18, (64, 3, 224, 224)),
    "ResNet-50": (models.resnet50, (32, 3, 224, 224)),
    "ResNeXt-50": (models.resnext50_32x4d, (32, 3, 224, 224)),
    "VGG-16": (models.vgg16, (16, 3, 224, 224)),
    "DenseNet-121": (models.densenet121, (16, 3, 224, 224)),
    "MobileNetV3": (models.mobilenet_v3_large, (64, 3, 224, 224)),
    "EfficientNet-B0": (models.efficientnet_b0, (32, 3, 224, 224)),
    "RegNetY-1.6GF": (models.regnet_y_1_6gf, (32, 3, 224, 224)),
    "ConvNeXt-T": (models.convnext_tiny, (16, 3, 224, 224)),
    "Swin-T": (models.swin_t, (16, 3, 224, 224)),
    "ViT-B/16": (models.vit_b_16, (16, 3, 224, 224)),
    "DeepLabV3": (lambda: models.segmentation.deeplabv3_resnet50(weights_backbone=None), (4, 3, 384, 384)),
    "R3D-18": (models.video.r3d_18, (4, 3, 16, 112, 112)),
    "LSTM": (lambda: nn.LSTM(400, 1150, 3), (70, 80, 400)),
    "two-way GRU": (lambda: nn.GRU(256, 768, 2, bidirectional=True), (400, 32, 256)),
    "two-way LSTM": (lambda: nn.LSTM(80, 320, 4, bidirectional=True), (800, 16, 80)),
}


def run(model: nn.Module, shape: tuple[int, ...], mode: str) -> None:
    trains = mode != "inference"
    layout = torch.channels_last if mode == "channels last" else torch.contiguous_format
    optimizer = torch.optim.AdamW(model.cuda().train(trains).to(memory_format=layout).parameters())
    torch.cuda.reset_peak_memory_stats()
    for _ in range(STEPS):
        batch = torch.empty(shape, device="cuda", memory_format=layout).normal_()
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=mode in MODES[2:]), torch.set_grad_enabled(trains):
            out = model(batch)
            out = out["out"] if isinstance(out, dict) else out[0] if isinstance(out, tuple) else out
            loss = out.float().square().mean()
        if trains:
            loss.backward()
            optimizer.step()


def main() -> None:
    share, shares = map(int, sys.argv[1:])
    for name, (build, shape) in list(MODELS.items())[share::shares]:
        for mode in MODES if len(shape) == 4 else MODES[:3]:
            run(build(), shape, mode)
            peaks = [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]
            print(json.dumps([name, mode, *peaks]))
            gc.collect()
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
