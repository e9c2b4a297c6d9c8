"""Second-order cones, with Nesterov-Todd scaling."""

import torch
from torch import Tensor

from torchksos.programs.conic import Block
from torchksos.solvers.cones.base import Cone, State, smooth_split


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _compute_tail_norm(a: Tensor) -> Tensor:
    return torch.linalg.vector_norm(a[..., 1:], dim=-1, keepdim=True)


class Lorentz(Cone):
    """The state is y and s. With J = diag(1, -1, …), `D = (2 v vᵀ - J) / β²`."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        matrix = block.rows.matrix
        self.count = matrix.shape[-2] // block.size
        self.head = torch.eye(1, block.size, dtype=matrix.dtype, device=matrix.device)[0]
        self.sign = 2 * self.head - 1
        if self.count == 1:
            self.signed_gram = self.rows.compute_gram(self.sign[None, None])

    @property
    def degree(self) -> int:
        return self.rows.groups * self.count

    def _split_cones(self, flat: Tensor) -> Tensor:
        return flat.unflatten(-1, (self.count, -1))

    def initialise(self, u: Tensor, barrier: Tensor, warm_start: State | None) -> None:
        difference = self._split_cones(u if warm_start is None else u - warm_start[0])
        head, norm = difference[..., :1], _compute_tail_norm(difference)
        unit = difference[..., 1:] / norm.clamp_min(1e-300)
        s, y = smooth_split(torch.stack([head + norm, head - norm]), barrier.unsqueeze(-1))
        self.state = tuple(
            0.5 * torch.cat([high + low, (high - low) * unit], -1).flatten(-2)
            for high, low in (y, s)
        )

    def linearise(self, u: Tensor) -> None:
        self.residual = u - self.state[1]
        pair = self._split_cones(torch.stack(self.state))
        head, norm = pair[..., :1], _compute_tail_norm(pair)
        self.radii = ((head - norm) * (head + norm)).sqrt()
        self.units = pair / self.radii
        self.reflections = self.units * self.sign
        (unit_y, unit_s), (radius_y, radius_s) = self.units, self.radii
        self.axis = (unit_y + self.reflections[1]) * (2 * _dot(unit_y, unit_s) + 2).rsqrt()
        self.weight = radius_y / radius_s
        self.inverse = self.reflections[1] / radius_s

    def compute_gram(self) -> Tensor:
        matrix = self.rows.matrix.unflatten(-2, (self.count, -1))
        along = ((self.axis * (2 * self.weight).sqrt()).unsqueeze(-2) @ matrix).squeeze(-2)
        if self.count == 1:
            return torch.addcmul(along.mT * along, self.signed_gram, self.weight, value=-1)
        return along.mT @ along - self.rows.compute_gram((self.weight * self.sign).flatten(-2))

    def apply_weight(self, du: Tensor) -> Tensor:
        du = self._split_cones(du)
        reflected = torch.addcmul(du * self.sign, self.axis, _dot(self.axis, du), value=-2)
        return (reflected * -self.weight).flatten(-2)

    def compute_dual_rhs(
        self, target: Tensor, share: Tensor | float, predicted: State | None
    ) -> Tensor:
        self.removed_residual = self.residual * share
        centring = target.unsqueeze(-1) * self.inverse
        if predicted is not None:
            centring = centring - self._compute_second_order(*map(self._split_cones, predicted))
        return centring.flatten(-2) - self.state[0] - self.apply_weight(self.removed_residual)

    def _compute_second_order(self, dy: Tensor, ds: Tensor) -> Tensor:
        """Mehrotra's term `W⁻¹ (λ \\ (W⁻¹Δs ∘ WΔy))`, in which the factors β of W cancel."""
        pivot = self.axis + self.head
        pivot = pivot * pivot[..., :1].rsqrt()

        def rotate(x: Tensor) -> Tensor:
            return pivot * _dot(pivot, x) - x * self.sign

        scaled_s, centre, scaled_y = rotate(torch.stack([ds, self.units[1], dy * self.sign]))
        scaled_y = scaled_y * self.sign
        product = scaled_s[..., :1] * scaled_y + scaled_y[..., :1] * scaled_s
        product[..., :1] = _dot(scaled_s, scaled_y)
        first = _dot(centre * self.sign, product)
        quotient = (product - first * centre) / centre[..., :1]
        quotient[..., :1] = first
        return rotate(quotient) / self.radii[1]

    def complete_step(self, du: Tensor, dy: Tensor) -> State:
        return dy, du + self.removed_residual

    def compute_relative_change(self, step: State) -> Tensor:
        change = self._split_cones(torch.stack(step)) / self.radii
        middle = _dot(self.reflections, change)
        factor = (middle + change[..., :1]) / (self.units[..., :1] + 1)
        spread = _compute_tail_norm(torch.addcmul(change, factor, self.units, value=-1))
        return torch.cat([middle - spread, middle + spread]).transpose(0, 1).flatten(1)

    def compute_gap(self) -> Tensor:
        return (self.state[0] * self.state[1]).sum((1, 2))
