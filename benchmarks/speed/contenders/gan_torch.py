"""MiddleGAN in tuned PyTorch. Arguments: the image size, steps per round, and "channels-last" or "compiled"."""

import itertools
import sys

import torch
from torch import nn
from torch.nn.functional import softplus

from benchmarks.speed.contenders import timing

size, steps = map(int, sys.argv[1:3])
WIDTHS = [64, 128, 256, 512][: size.bit_length() - 3]


def build_generator() -> nn.Module:
    stack = [nn.Linear(100, 16 * WIDTHS[-1], bias=False), nn.Unflatten(1, (WIDTHS[-1], 4, 4))]
    for in_channels, out_channels in itertools.pairwise([*WIDTHS[::-1], 3]):
        stack += [
            nn.BatchNorm2d(in_channels),
            nn.ReLU(True),
            nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1, bias=False),
        ]
    return nn.Sequential(*stack, nn.Tanh())


def build_discriminator() -> nn.Module:
    stack = [nn.Conv2d(3, WIDTHS[0], 4, 2, 1), nn.LeakyReLU(0.2, True)]
    for in_channels, out_channels in itertools.pairwise(WIDTHS):
        stack += [
            nn.Conv2d(in_channels, out_channels, 4, 2, 1, bias=False),
            nn.BatchNorm2d(out_channels),
            nn.LeakyReLU(0.2, True),
        ]
    return nn.Sequential(*stack, nn.Flatten(), nn.Linear(16 * WIDTHS[-1], 1))


networks = [
    each.to(memory_format=torch.channels_last)
    for each in (build_generator(), build_discriminator(), build_discriminator())
]
optimizers = [torch.optim.Adam(each.parameters(), 2e-4, (0.5, 0.999), fused=True) for each in networks]
generator, *discriminators = (
    [torch.compile(each, dynamic=False) for each in networks] if sys.argv[3] == "compiled" else networks
)
reals = [torch.rand(64, 3, size, size).contiguous(memory_format=torch.channels_last) for _ in discriminators]
autocast = torch.autocast("cpu", torch.bfloat16, enabled=timing.has_bfloat16())


def apply_gradients(index: int, loss: torch.Tensor) -> None:
    optimizers[index].zero_grad()
    loss.backward(inputs=list(networks[index].parameters()))
    optimizers[index].step()


def train_step() -> None:
    """One pass of the generator and one draw of noise serve all three updates."""
    noise = 0.8 * torch.randn(64, size, size, 3).permute(0, 3, 1, 2)
    with autocast:
        fakes = generator(torch.randn(64, 100)) + noise
    for index, (discriminator, real) in enumerate(zip(discriminators, reals, strict=True), 1):
        with autocast:
            real_logits, fake_logits = discriminator(torch.cat([real + noise, fakes.detach()])).chunk(2)
        apply_gradients(index, (softplus(-real_logits) + softplus(fake_logits)).mean())
    with autocast:
        generator_objective = torch.stack([softplus(discriminator(fakes)) for discriminator in discriminators])
    apply_gradients(0, -generator_objective.mean())


timing.run_rounds(train_step, steps)
