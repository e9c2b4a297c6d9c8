"""Seeded random problems whose data violate their constraints, and a dense check of a fit."""

from dataclasses import dataclass, field

import numpy as np
import torch

import torchksos as ks

FINEST = {1: 1 / 30, 2: 1 / 10, 3: 1 / 4}
DESIGNS = ["uniform", "skewed", "clustered", "discrete"]
SIDE = {1: 4001, 2: 121, 3: 27}


@dataclass
class Case:
    """`checks` holds (order, axis, sign, bound, region): sign · difference ≥ sign · bound."""

    x: torch.Tensor
    y: torch.Tensor
    domain: ks.Box
    options: dict
    constraints: list = field(default_factory=list)
    checks: list = field(default_factory=list)
    pins: list = field(default_factory=list)

    def layer(self, **options):
        return ks.ShapeConstrainedRegression(
            self.constraints, domain=self.domain, **{**self.options, **options}
        )

    def violation(self, fit):
        """The worst violation that values of `fit` on a grid show, over the scale of y."""
        inputs, worst = self.domain.inputs, 0.0
        for order, axis, sign, bound, region in self.checks:
            side = SIDE[inputs]
            values = fit(region.points(side**inputs)).detach().reshape(*[side] * inputs, -1)
            if order == "cross":
                worst = max(worst, -values.diff(dim=-1).min().item())
                continue
            differences = values.diff(order, dim=axis) if order else values
            worst = max(worst, -(sign * (differences - bound)).min().item())
        for point, value in self.pins:
            worst = max(worst, (fit(point) - value).abs().max().item())
        return worst / self.y.std().item()


def sample_design(rng, row_count, input_count, design):
    """Points of the unit box, distributed as one of `DESIGNS`."""
    shape = (row_count, input_count)
    unit = rng.uniform(size=shape)
    if design == "skewed":
        values = rng.lognormal(sigma=rng.uniform(1, 2.5), size=shape)
        return values / values.max(0)
    if design == "clustered":
        centres = rng.uniform(0.05, 0.95, (rng.integers(2, 5), input_count))
        spread = 10 ** rng.uniform(-3, -1.3) * rng.normal(size=shape)
        return np.clip(centres[np.arange(row_count) % len(centres)] + spread, 0, 1)
    if design == "discrete":
        level_count = rng.integers(2, 8)
        levels = rng.permuted(np.arange(row_count)[:, None] % level_count + 0 * unit, axis=0)
        return levels / (level_count - 1)
    return unit


def random_case(seed, inputs=None, every_kernel=False, every_loss=False, design="uniform"):
    """A problem that a constant function shows to be feasible."""
    rng = np.random.default_rng(seed)
    inputs = inputs or int(rng.choice([1, 2, 3], p=[0.7, 0.22, 0.08]))
    rows = int(rng.choice([12, 40, 120, 300]))
    lower, width = rng.normal(size=inputs) * 5, 10 ** rng.uniform(-2, 3, inputs)
    unit = sample_design(rng, rows, inputs, design)
    along = unit @ rng.normal(size=(inputs, 2))
    signal = [
        np.sin(6 * along[:, 0]) + along[:, 1],
        np.abs(along[:, 0] - np.median(along[:, 0])) * rng.choice([-1, 1]),
        (along[:, 0] > np.median(along[:, 0])) + 0.3 * along[:, 1],
        along[:, 0] ** 2 - along[:, 1],
    ][rng.integers(4)]
    signal = signal if np.ptp(signal) > 1e-9 else along[:, 0]  # Two levels can give equal values.
    noise = rng.choice([0, 0.02, 0.3]) * signal.std() * rng.normal(size=rows)
    y = signal + noise
    if design == "discrete" and seed % 2:
        y = np.round(4 * (y - y.min()) / np.ptp(y))
    y = (y + rng.normal()) * 10 ** rng.uniform(-3, 3)

    bandwidth = width * FINEST[inputs] ** rng.uniform()
    kernel, smoothness = ks.Gaussian(bandwidth), 9
    if every_kernel and rng.uniform() < 0.5:
        others = [ks.Cauchy(3 * bandwidth), ks.Polynomial(4), ks.Exponential(), ks.Additive()]
        others += [ks.Matern(nu, bandwidth) for nu in (0.5, 1.5, 2.5, 3.5)]
        kernel = others[rng.integers(len(others))]
        smoothness = getattr(kernel, "nu", 9)
    domain = ks.Box(lower, lower + width)
    case = Case(torch.tensor(lower + width * unit), torch.tensor(y), domain, {"kernel": kernel})

    low, middle, high = np.quantile(y, [0.2, 0.5, 0.8]).tolist()
    kinds = ["bounded", "pin", "monotone", "monotone", "curved"]
    kinds = kinds[: 5 if smoothness > 2 else 4 if smoothness > 1 else 2]
    used = set()
    for kind in rng.choice(kinds, size=min(len(kinds), rng.integers(1, 4)), replace=False):
        axis, sign, region = int(rng.integers(inputs)), int(rng.choice([-1, 1])), None
        if (kind, axis) in used:
            continue
        used.add((kind, axis))
        if rng.uniform() < 0.25:
            start = rng.uniform(0, 0.5, inputs)
            region = ks.Box(lower + width * start, lower + width * (start + 0.45))
        if kind == "bounded":
            case.constraints.append(ks.Bounded(low, high, region=region))
            case.checks += [(0, 0, 1, low, region or domain), (0, 0, -1, high, region or domain)]
        elif kind == "pin":
            point = torch.tensor(lower + width * rng.uniform(size=(1, inputs)))
            case.constraints.append(ks.Interpolates(point, [middle]))
            case.pins.append((point, middle))
        else:
            shapes = {
                "monotone": (ks.Increasing, ks.Decreasing),
                "curved": (ks.Convex, ks.Concave),
            }[kind]
            case.constraints.append(shapes[sign < 0](axis, region=region))
            case.checks.append((1 + (kind == "curved"), axis, sign, 0.0, region or domain))
    if every_loss and (draw := rng.uniform()) < 0.4:
        levels = [0.2, 0.5, 0.8] if draw < 0.35 else 0.7
        case.options["loss"] = ks.Huber(0.2 * y.std()) if draw < 0.2 else ks.Pinball(levels)
        if draw >= 0.2 and levels != 0.7:
            case.checks.append(("cross", 0, 1, 0.0, domain))
    return case
