"""Seeded networks for tests."""

import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet


def randomised(model, seed=0):
    """Fresh batch norms are identities, and timm zeroes each block's last. Both hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for part in model.modules():
        if isinstance(part, nn.BatchNorm2d):
            part.weight.data.uniform_(0.3, 0.9, generator=generator)
            part.bias.data.normal_(0, 0.2, generator=generator)
            part.running_mean.normal_(0, 0.2, generator=generator)
            part.running_var.uniform_(0.7, 1.5, generator=generator)
    return model.eval().requires_grad_(False)


def small_resnet(seed=0, classes=10):
    torch.manual_seed(seed)
    return randomised(ResNet(BasicBlock, [1, 1, 1, 1], num_classes=classes), seed)


def narrow_resnet(block="basic", layers=(1, 1, 1, 1), seed=0, **options):
    """As narrow as the Triton kernels allow, since their interpreter is slow."""
    from timm.models import resnet

    torch.manual_seed(seed)
    kind = {"basic": resnet.BasicBlock, "bottleneck": resnet.Bottleneck}[block]
    options = {"channels": (64, 32, 32, 96), "num_classes": 10} | options
    return randomised(resnet.ResNet(kind, layers, **options), seed)


def noise(*shape, seed=0, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def relative_gap(value, truth):
    return float((value - truth).norm() / truth.norm())
