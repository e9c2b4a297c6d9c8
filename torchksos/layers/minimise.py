"""Minimising a Python function by sums of squares on a shrinking box and in trust regions."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from torchksos.domains.box import Box
from torchksos.features.squares import validate_operator_size
from torchksos.kernels.radial import Gaussian
from torchksos.layers.minimum import GlobalMinimum
from torchksos.tensors import as_float64

# The fraction of a round's evaluations that samples its box.
_SAMPLING_FRACTION = 0.5
# A local model takes this many points per coefficient of a quadratic, up to a limit.
_POINTS_PER_COEFFICIENT, _MAX_LOCAL_POINTS = 2.0, 80
# The bandwidth of a local model, in distances to its farthest point.
_LOCAL_BANDWIDTH = 2.0
# The factors on a trust region's radius after a step that improves the value and one that fails.
_EXPANSION, _CONTRACTION = 2.0, 0.6
# A local search has converged at this radius, as a fraction of the domain's sides.
_MIN_RADIUS = 1e-8
# Before the last round, it is suspended at this fraction of the spacing of the round's samples.
_COARSE_RADIUS = 0.02
# A step that is shorter than this fraction of the radius shrinks the radius as if it were not.
_MIN_STEP_FRACTION = 0.25
# A search is contracted if this many steps like its last one would not reach the best value.
_MAX_CATCH_UP_STEPS = 5
# No search starts from a point that has a better one within this many radii.
_EXCLUSION_RADII = 2.0


@dataclass(frozen=True)
class Search:
    """The best point `(d,)` that was evaluated, the function's value there, and their number."""

    point: Tensor
    value: float
    evaluations: int


class _History:
    """The evaluations so far, at points of the unit box of the inputs that are not fixed.

    Attributes:
        radii: The trust-region radius of each point; zero where no local search may start.
    """

    def __init__(self, function: Callable[[Tensor], Any], domain: Box, vectorised: bool) -> None:
        self.function, self.domain, self.vectorised = function, domain, vectorised
        self.free_mask = domain.upper > domain.lower
        self.points = torch.zeros(0, int(self.free_mask.sum()), dtype=torch.float64)
        self.values = self.radii = torch.zeros(0, dtype=torch.float64)
        self.generator = torch.Generator().manual_seed(0)

    def map_to_domain(self, points: Tensor) -> Tensor:
        fractions = points.new_zeros(len(points), self.domain.inputs)
        fractions[:, self.free_mask] = points
        return torch.lerp(self.domain.lower, self.domain.upper, fractions)

    def evaluate_points(self, points: Tensor, radius: float = 0.0) -> Tensor:
        points = points.clamp(0, 1)
        x = self.map_to_domain(points)
        results = self.function(x) if self.vectorised else [self.function(point) for point in x]
        values = as_float64(results, x.device, "The function's result").detach().flatten()
        if len(values) != len(x) or not values.isfinite().all():
            raise ValueError(
                f"The function must give one finite number at each point of {self.domain}."
            )
        self.points = torch.cat([self.points, points])
        self.values = torch.cat([self.values, values])
        self.radii = torch.cat([self.radii, torch.full_like(values, radius)])
        return values

    def select_start(self, min_radius: float) -> int:
        """The best point whose radius exceeds `min_radius` and that has no better neighbour."""
        candidates = (self.radii > min_radius).nonzero()[:, 0]
        if not len(candidates):
            return int(self.values.argmin())
        candidates = candidates[self.values[candidates].argsort(stable=True)]
        distances = torch.cdist(self.points[candidates], self.points)
        neighbour_mask = distances < _EXCLUSION_RADII * self.radii[candidates, None]
        dominated_mask = (neighbour_mask & (self.values < self.values[candidates, None])).any(1)
        return int(candidates[dominated_mask.int().argmin()])


def minimise(
    function: Callable[[Tensor], Any],
    domain: Box,
    *,
    samples: int = 100,
    rounds: int = 4,
    shrink: float = 0.3,
    vectorised: bool = False,
    layer: GlobalMinimum | None = None,
) -> Search:
    """Search a box for a function's global minimum, without derivatives. This is no guarantee.

    Each round spends half of its evaluations on samples of a box, and one on the minimiser that
    `GlobalMinimum` estimates from them. The others go to trust-region searches from the best
    points, with `GlobalMinimum` as the local model. The next box is centred on the best point.

    Args:
        function: From a float64 point `(d,)` on the CPU to a number.
        domain: A finite box. Numbers as its ends mean one input.
        samples: Evaluations in each round, besides that of the estimate.
        rounds: How many boxes are searched.
        shrink: Each box's sides as a fraction of the previous one's.
        vectorised: Whether the function instead takes points `(M, d)` to values `(M,)`.
        layer: Replaces `GlobalMinimum()` on the boxes. The local models use its solver.

    Example:
        >>> found = minimise(lambda x: (x - 0.3).square().sum(), Box([-1, -1], [1, 1]), rounds=1)
        >>> [round(entry, 4) for entry in found.point.tolist()]
        [0.3, 0.3]
    """
    if not isinstance(domain, Box) or not all(map(math.isfinite, domain.low + domain.high)):
        raise ValueError(f"domain must be a finite Box(lower, upper), not {domain!r}.")
    if samples < 2 or rounds < 1 or not 0 < shrink <= 1:
        raise ValueError("minimise needs samples ≥ 2, rounds ≥ 1 and 0 < shrink ≤ 1.")
    validate_operator_size(1, samples)
    layer = layer or GlobalMinimum(solver="torch", on_failure="mask")
    local_layer = GlobalMinimum(Gaussian(_LOCAL_BANDWIDTH), solver=layer.solver, on_failure="mask")
    history = _History(function, domain, vectorised)
    inputs, sample_count = history.points.shape[1], math.ceil(_SAMPLING_FRACTION * samples)
    if not inputs:
        return Search(
            domain.lower, history.evaluate_points(history.points.new_zeros(1, 0)).item(), 1
        )

    sequence = torch.quasirandom.SobolEngine(inputs, scramble=True, seed=0)
    side, centre = 1.0, history.points.new_full((inputs,), 0.5)
    for round_index in range(rounds):
        spacing = side / sample_count ** (1 / inputs)
        points = centre + side * (sequence.draw(sample_count, dtype=torch.float64) - 0.5)
        values = history.evaluate_points(points, spacing / 2)
        with torch.no_grad():
            estimate = layer(history.map_to_domain(points), values).point
        estimate = (estimate - domain.lower) / (domain.upper - domain.lower)
        history.evaluate_points(estimate[history.free_mask].unsqueeze(0), spacing / 2)
        budget = (round_index + 1) * (samples + 1)
        while len(history.values) < budget:
            index = int(history.values.argmin())
            if round_index < rounds - 1 or history.radii[index] <= _MIN_RADIUS:
                index = history.select_start(_COARSE_RADIUS * spacing)
            _take_local_step(history, local_layer, index, budget)
        side *= shrink
        centre = history.points[history.values.argmin()].clamp(side / 2, 1 - side / 2)
    best = history.values.argmin()
    point = history.map_to_domain(history.points[best].unsqueeze(0))[0]
    return Search(point, history.values[best].item(), len(history.values))


def _take_local_step(history: _History, layer: GlobalMinimum, index: int, budget: int) -> None:
    """One trust-region step from the point `index`. An improved point inherits the radius."""
    centre, value = history.points[index], history.values[index]
    radius = history.radii[index].item()
    coefficient_count = math.comb(len(centre) + 2, 2)
    count = min(int(_POINTS_PER_COEFFICIENT * coefficient_count), _MAX_LOCAL_POINTS)
    offsets = history.points - centre
    distances, nearest = offsets.norm(dim=1).topk(min(count, len(offsets)), largest=False)
    scale = distances.max().clamp_min(_MIN_RADIUS)
    points = offsets[nearest] / scale
    with torch.no_grad():
        step = layer(points, history.values[nearest]).point
    # The model's minimiser stays in the box around its points. From a face, step further out.
    outward = (step >= points.amax(0)).double() - (step <= points.amin(0)).double()
    step = (centre + scale * step + radius * outward).clamp(0, 1) - centre
    length = min(step.norm().item(), radius)
    step = length * normalize(step, dim=0)
    length = max(length, _MIN_STEP_FRACTION * radius)
    first = len(history.values)
    if history.evaluate_points((centre + step).unsqueeze(0)) >= value and first + 1 < budget:
        # After a failure, a point in a random direction improves the next model's geometry.
        direction = torch.randn(len(centre), generator=history.generator, dtype=step.dtype)
        history.evaluate_points((centre + length / 2 * normalize(direction, dim=0)).unsqueeze(0))
    trial = first + int(history.values[first:].argmin())
    decrease, excess = value - history.values[trial], history.values[trial] - history.values.min()
    if decrease > 0:
        factor = _EXPANSION if _MAX_CATCH_UP_STEPS * decrease > excess else _CONTRACTION / 2
        history.radii[index], history.radii[trial] = 0, factor * length
    else:
        history.radii[index] = _CONTRACTION * length
