"""The cost of a learnable activation against a piecewise-linear one."""

import torch
from network_peers import PiecewiseLinear
from torch import nn

import torchksos as ks

WARM_UP_STEPS = 100


def build_learnable(channel_count):
    return ks.ShapeConstrainedFunction([ks.Increasing()], ks.Box(-3, 3), channel_count)


def make_activation_step(layer, channel_count, row_count, warm_up_steps=WARM_UP_STEPS):
    """An Adam step towards targets that fall in places, so that the constraints bind.

    The inputs need gradients, and a few lie outside the domain.
    """
    torch.manual_seed(0)
    optimiser = torch.optim.Adam(layer.parameters(), 0.01)
    phases, batches = 6 * torch.rand(channel_count), []
    for _ in range(8 if row_count < 10_000 else 1):
        x = torch.randn(row_count, channel_count)
        y = 0.5 * x + (2 * x + phases).sin() + 0.1 * torch.randn_like(x)
        batches.append((x.requires_grad_(), y))

    def run_step():
        batches.append(batches.pop(0))
        x, y = batches[0]
        x.grad = None
        optimiser.zero_grad()
        (layer(x) - y).square().mean().backward()
        optimiser.step()

    for _ in range(warm_up_steps):
        run_step()
    return run_step


@torch.no_grad()
def measure_binding_share(layer):
    """The share of the channels that are flat somewhere."""
    grid = torch.linspace(-3, 3, 500).unsqueeze(-1).expand(-1, layer.channels)
    return (layer.derivative(grid).amin(0) < 1e-3).float().mean().item()


def make_activation_steps(channel_count, row_count):
    """Our layer, its step and the piecewise-linear layer's step."""
    warm_up_steps = WARM_UP_STEPS if row_count < 10_000 else 1
    layer = build_learnable(channel_count)
    models = layer, PiecewiseLinear(channel_count)
    return layer, *(
        make_activation_step(m, channel_count, row_count, warm_up_steps) for m in models
    )


def train_encoder(seed, step_count=100):
    """The test MSE of a new encoder and an increasing head. The noise's variance is 0.01."""
    torch.manual_seed(seed)
    encoder = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1), nn.Sigmoid())
    head = ks.ShapeConstrainedRegression([ks.Increasing()], domain=ks.Box(0, 1))
    optimiser = torch.optim.Adam([*encoder.parameters(), *head.parameters()], 0.01)

    def compute_loss(row_count):
        x = torch.randn(2, row_count, 4)
        y = (x[..., 0] - 0.5 * x[..., 1]).tanh() + 0.1 * torch.randn(2, row_count)
        return (head(encoder(x[0]), y[0])(encoder(x[1])) - y[1]).square().mean()

    for _ in range(step_count):
        optimiser.zero_grad()
        compute_loss(100).backward()
        optimiser.step()
    with torch.no_grad():
        return compute_loss(1000).item()
