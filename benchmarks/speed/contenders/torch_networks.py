"""The networks of the PyTorch peers: a small network on digits, or a head on SigLIP's features."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from benchmarks.speed.contenders import timing

BATCH_SIZE, FEATURE_COUNT = 64, 256


class RandomAffine(nn.Module):
    """A random zoom, shear and shift in training."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if self.training:
            count = len(images)
            matrices = torch.eye(2, 3) * (0.8 + 0.6 * torch.rand(count, 1, 1)) + 0.3 * (torch.rand(count, 2, 3) - 0.5)
            grid = nn.functional.affine_grid(matrices, images.shape, align_corners=False)
            images = nn.functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        return nn.functional.instance_norm(images, eps=1e-3)


class Network(nn.Module):
    def __init__(self, inputs: torch.Tensor, class_count: int) -> None:
        super().__init__()
        stack, width = [], inputs.shape[1]
        if inputs.ndim == 4:
            stack = [RandomAffine()]
            for filters, kernel, stride in ((32, 5, 2), (64, 3, 1), (64, 3, 2), (128, 3, 1), (128, 3, 2)):
                stack += [nn.Conv2d(width, filters, kernel, stride, kernel // 2, bias=False)]
                stack += [nn.BatchNorm2d(filters), nn.ReLU(True)]
                width = filters
            stack += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        self.backbone = nn.Sequential(*stack, nn.Linear(width, FEATURE_COUNT), nn.BatchNorm1d(FEATURE_COUNT), nn.ReLU())
        self.head = nn.Linear(FEATURE_COUNT, class_count)
        self.to(memory_format=torch.channels_last)
        if timing.has_bfloat16():
            autocast_forward = torch.autocast("cpu", torch.bfloat16)(self.backbone.forward)
            self.backbone.forward = lambda inputs: autocast_forward(inputs).float()

    def forward(self, inputs: torch.Tensor, sample_weight: None = None) -> torch.Tensor:
        return self.head(self.backbone(inputs))

    def compute_accuracy(self, task: dict[str, torch.Tensor]) -> float:
        self.eval()
        with torch.no_grad():
            predicted = torch.cat([self(batch).argmax(1) for batch in task["test"].split(256)])
        self.train()
        return float((predicted == task["test_labels"]).float().mean())


def set_learning_rate(optimizers: Iterable[torch.optim.Optimizer], learning_rate: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate


def load_task(path: str) -> tuple[dict[str, torch.Tensor], Network]:
    torch.manual_seed(0)
    task = {name: torch.from_numpy(values) for name, values in np.load(path).items()}
    task = {name: values.permute(0, 3, 1, 2) if values.ndim == 4 else values for name, values in task.items()}
    return task, Network(task["source"], int(task["labels"].max()) + 1)
