"""Smooth, strictly increasing changes of variables that spread out unevenly distributed inputs."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchksos.domains.box import Box
from torchksos.features.warp_terms import WarpTerms, propose_terms
from torchksos.kernels.base import Order
from torchksos.tables import read_table
from torchksos.tensors import as_float64

#: The limit on the size of theta, which keeps every slope positive in float64.
MAX_THETA = 10.0
BISECTION_STEPS = 100


class Warp(nn.Module):
    """`u_j = slope_j · x_j + Σ_k weights_kj · atan((x_j - centres_k) / scales_k)` for each input j.

    A layer with a warp fits `f(x) = g(u(x))`, with u rescaled to map the domain onto itself. Since
    u is strictly increasing, bounds, monotonicity, pins and regions of g are those of f.

    Args:
        centres: `(K,)`, in the units of x.
        scales: `(K,)`, positive.
        weights: `(K, d)`, with one positive entry per row, in the column of the term's input. An
            input without terms is not warped.
        slopes: `(d,)`, positive.
        learn: Whether `theta` is trained. It is `(2, W)` for W warped inputs: the logs of a factor
            on each one's scales, and of a factor on its slope.

    Example:
        >>> x = torch.logspace(-3, 3, 7)
        >>> Warp.from_samples(x, learn=False).bind(Box(1e-3, 1e3))(x[:, None]).round().flatten()
        tensor([   0.,  163.,  330.,  498.,  665.,  832., 1000.], dtype=torch.float64)
    """

    centres: Tensor
    scales: Tensor
    weights: Tensor
    slopes: Tensor
    theta: Tensor

    def __init__(
        self, centres: Any, scales: Any, weights: Any, slopes: Any, *, learn: bool = True
    ) -> None:
        super().__init__()
        given = {"centres": centres, "scales": scales, "weights": weights, "slopes": slopes}
        for name, value in given.items():
            self.register_buffer(name, as_float64(value, name=name).detach().clone())
        term_count, input_count = self.centres.numel(), self.slopes.numel()
        shapes = [(term_count,), (term_count,), (term_count, input_count), (input_count,)]
        valid = [buffer.shape for buffer in self.buffers()] == shapes and all(
            [
                all(buffer.isfinite().all() for buffer in self.buffers()),
                (self.scales > 0).all() and (self.slopes > 0).all() and (self.weights >= 0).all(),
                ((self.weights > 0).sum(1) == 1).all(),
            ]
        )
        if not valid:
            raise ValueError(
                "Warp needs finite centres (K,), positive scales (K,), weights (K, d) with one "
                "positive entry per row, and positive slopes (d,)."
            )
        self.learn = learn
        self.term_inputs = tuple(self.weights.argmax(1).tolist())
        theta = self.slopes.new_zeros(2, len(self.inputs))
        if learn:
            self.theta = nn.Parameter(theta)
        else:
            self.register_buffer("theta", theta)

    @property
    def inputs(self) -> list[int]:
        """The indices of the warped inputs."""
        return sorted(set(self.term_inputs))

    @classmethod
    def from_samples(
        cls, x: Any, inputs: Sequence[int] | None = None, *, learn: bool = True
    ) -> Self:
        """The warp that distributes the distinct values of each input most evenly.

        Args:
            x: `(N, d)`, or `(N,)`.
            inputs: The indices of the inputs to warp; by default all with two values or more.
        """
        points = read_table(x)[0].detach().double()
        points = points.unsqueeze(-1) if points.ndim == 1 else points.flatten(0, -2)
        if not points.isfinite().all():
            raise ValueError("x holds NaN or infinite values: drop those rows.")
        terms: list[WarpTerms | None] = [None] * points.shape[1]
        for index in range(len(terms)) if inputs is None else inputs:
            values = points[:, index].unique().numpy(force=True)
            if len(values) > 1:
                lower, width = values[0], values[-1] - values[0]
                unit = (values - lower) / width
                best = min(propose_terms(unit), key=lambda t: t.measure_unevenness(unit))
                terms[index] = best.rescale(lower, width)
        return cls.from_terms(terms, learn=learn).to(points.device)

    @classmethod
    def from_terms(cls, terms: Sequence[WarpTerms | None], *, learn: bool = True) -> Self:
        """From each input's terms, or None for an input that is not warped."""
        rows = [
            (centre, scale, [float(j == index) for j in range(len(terms))])
            for index, own in enumerate(terms)
            if own is not None
            for centre, scale in zip(own.centres.tolist(), own.scales.tolist())
        ]
        if not rows:
            raise ValueError("A Warp needs an input with two distinct values or more.")
        centres, scales, weights = zip(*rows)
        slopes = [1.0 if own is None else own.slope for own in terms]
        return cls(centres, scales, weights, slopes, learn=learn)

    def bind(self, domain: Box) -> "BoundWarp":
        """A differentiable snapshot that maps `domain` onto itself."""
        if domain.inputs != len(self.slopes):
            raise ValueError(f"The warp has {len(self.slopes)} inputs, but x has {domain.inputs}.")
        factors = self.slopes.new_ones(2, domain.inputs)
        factors[:, self.inputs] = self.theta.double().clamp(-MAX_THETA, MAX_THETA).exp()
        scales = self.scales * factors[0, list(self.term_inputs)]
        return BoundWarp(self, scales, self.slopes * factors[1], domain)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A cast to float32 would merge the centres of an input with a large offset.
        return super()._apply(lambda t: t.to(fn(t.new_empty(0)).device), recurse)

    def extra_repr(self) -> str:
        return f"inputs={self.inputs}, terms={len(self.centres)}, learn={self.learn}"


class BoundWarp(nn.Module):
    """A `Warp` that maps a box onto itself, and continues along its tangent beyond the box.

    Points are float64 `(..., d)`.
    """

    centres: Tensor
    scales: Tensor
    weights: Tensor
    slopes: Tensor
    box: Tensor
    origin_terms: Tensor
    edge_slopes: Tensor

    def __init__(self, warp: Warp, scales: Tensor, slopes: Tensor, domain: Box) -> None:
        super().__init__()
        self.term_inputs = warp.term_inputs
        self.register_buffer("centres", warp.centres.clone())
        self.register_buffer("scales", scales)
        self.register_buffer("box", scales.new_tensor([domain.low, domain.high]))
        lower_terms, upper_terms = self._standardise(self.box).atan()
        widths = scales.new_tensor(domain.widths)
        mean_slopes = slopes + (upper_terms - lower_terms) @ warp.weights / widths
        self.register_buffer("origin_terms", lower_terms)
        self.register_buffer("weights", warp.weights / mean_slopes)
        self.register_buffer("slopes", slopes / mean_slopes)
        self.register_buffer("edge_slopes", self._differentiate_inside(self.box, 1))

    def _clamp(self, x: Tensor) -> Tensor:
        """`Tensor.clamp` would not pass the whole gradient on a face."""
        nearest = x.detach().clamp(self.box[0], self.box[1])
        return x.where(x == nearest, nearest)

    def _standardise(self, x: Tensor) -> Tensor:
        return (x[..., list(self.term_inputs)] - self.centres) / self.scales

    def forward(self, x: Tensor) -> Tensor:
        lower, upper = self.box
        inside = self._clamp(x)
        terms = self._standardise(inside).atan() - self.origin_terms
        u = lower + (self.slopes * (inside - lower) + terms @ self.weights)
        # Rounding must not move a point across a face of the box.
        exact = torch.where(x < upper, u.detach().clamp(lower, upper), upper).where(
            x > lower, lower
        )
        u = exact + (u - u.detach())
        u = u + (x - inside) * torch.where(x < lower, self.edge_slopes[0], self.edge_slopes[1])
        return u.where((self.weights > 0).any(0), x)

    def derivative(self, x: Tensor, order: int = 1) -> Tensor:
        """The derivative of this order of each `u_j` in `x_j`."""
        inside = self._clamp(x)
        values = self._differentiate_inside(inside, order)
        return values if order == 1 else values * (x == inside)

    def _differentiate_inside(self, x: Tensor, order: int) -> Tensor:
        z = self._standardise(x)
        if order == 1:
            return self.slopes + (1 / (self.scales * (1 + z.square()))) @ self.weights
        amplitude = math.factorial(order - 1) * (self.scales * (1 + z.square()).sqrt()) ** -order
        return (amplitude * (order * (z.atan() + math.pi / 2)).sin()) @ self.weights

    def compose(
        self, function: Callable[[Tensor, Order], Tensor], x: Tensor, order: Order
    ) -> Tensor:
        """`∂^order g(u(x))` by Faà di Bruno's formula, where `function(u, k)` is `∂^k g(u)`."""
        u = self(x)
        if not any(order[j] for j in self.term_inputs):
            return function(u, order)
        derivatives = [self.derivative(x, n) for n in range(1, max(order) + 1)]
        factors = [
            _compute_bell_polynomials([d[..., j, None] for d in derivatives[:n]])
            if j in self.term_inputs
            else {n: 1.0}
            for j, n in enumerate(order)
        ]
        first, *others = (
            function(u, inner) * math.prod(own[k] for own, k in zip(factors, inner))
            for inner in itertools.product(*factors)
        )
        return sum(others, first)

    @torch.no_grad()
    def invert(self, u: Tensor) -> Tensor:
        """The points of the box that map to the points u of the box."""
        lower, upper = (end.expand_as(u) for end in self.box)
        for _ in range(BISECTION_STEPS):
            middle = (lower + upper) / 2
            below = self(middle) < u
            lower, upper = middle.where(below, lower), upper.where(below, middle)
        return upper.where(u > self.box[0], lower)

    @torch.no_grad()
    def bound_slopes(self) -> tuple[Tensor, Tensor]:
        """A lower and an upper bound `(d,)` of each input's slope."""
        return self.slopes, self.slopes + (1 / self.scales) @ self.weights

    def extra_repr(self) -> str:
        return f"inputs={sorted(set(self.term_inputs))}"


def _compute_bell_polynomials(derivatives: list[Tensor]) -> dict[int, Any]:
    """The partial Bell polynomials `B_{n,k}` by k, from the first n derivatives."""
    table: list[dict[int, Any]] = [{0: 1.0}]
    for n in range(1, len(derivatives) + 1):
        row: dict[int, Any] = {}
        for i in range(1, n + 1):
            for k, value in table[n - i].items():
                row[k + 1] = (
                    row.get(k + 1, 0) + math.comb(n - 1, i - 1) * derivatives[i - 1] * value
                )
        table.append(row)
    return table[-1]
