"""One inequality as the rows of a sum of squares."""

import itertools
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchksos.constraints.conditions import AffineConstraint
from torchksos.features.squares import compute_positive_root, evaluate_features, factorise_gram
from torchksos.kernels.base import Kernel
from torchksos.objectives.problem import Problem
from torchksos.planning.base import Attempt
from torchksos.programs.assembly import Assembly
from torchksos.programs.forms import (
    Form,
    build_point_form,
    concatenate,
    get_matrix_cone,
    interleave,
)
from torchksos.programs.packing import Segment
from torchksos.tensors import as_float64

# A pin on a bound leaves no operator strictly inside the cone. Yielding by this share of the
# data's scale restores one.
EQUALITY_TOLERANCE = 1e-7


def compute_row_size(form: Form) -> Tensor:
    """`(B, 1)`: the root mean square of the rows' norms, with gradients; one if all are zero."""
    squares = (part.square().sum(-1).mean(1, keepdim=True) for part in form.parts.values())
    return compute_positive_root(sum(squares, form.offset.new_zeros(1, 1)))


@cache
@torch.inference_mode(False)
def _get_directions(size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Unit vectors v whose `vᵀGv` determine a symmetric G, and those values from its triangle."""
    pairs = list(itertools.combinations_with_replacement(range(size), 2))
    vectors = as_float64([[float(k in pair) for k in range(size)] for pair in pairs], device)
    vectors = vectors / vectors.norm(dim=1, keepdim=True)
    mixing = [vectors[:, i] * vectors[:, j] * (1 if i == j else 2) for i, j in pairs]
    return vectors, torch.stack(mixing, 1)


def _combine_directions(features: Tensor, size: int) -> Tensor:
    """`φ ⊗ v` for each point in turn and each direction."""
    if size == 1:
        return features
    return torch.kron(features.contiguous(), _get_directions(size, features.device)[0])


@dataclass
class SquareRows:
    """A condition, less the margin, at its points.

    A matrix G is taken as `S G S`, with the diagonal S of determinant one that gives its diagonal
    entries one size.

    Attributes:
        entries: The upper triangle at all points.
        balance: The diagonal of S, `(B, size)`.
        unit: `(B, 1)`, the size of a row.
        chosen: The indices of the points that have equalities. At the others the condition only
            has to hold.
    """

    condition: AffineConstraint
    points: Tensor
    entries: list[Form]
    balance: Tensor
    unit: Tensor
    chosen: Tensor
    factor: Tensor | None = None
    segment: Segment | None = None
    scale: Tensor | None = None

    @classmethod
    def of(
        cls,
        problem: Problem,
        condition: AffineConstraint,
        points: Tensor,
        margin: Tensor,
        chosen: Tensor,
    ) -> "SquareRows":
        pairs = list(itertools.combinations_with_replacement(range(condition.size), 2))
        forms = [build_point_form(problem, entry, points[None]) for entry in condition.entries]
        diagonal = [form for form, (i, j) in zip(forms, pairs) if i == j]
        for form in diagonal:
            form.offset = form.offset - margin
        sizes = torch.cat(torch.broadcast_tensors(*map(compute_row_size, diagonal)), 1)
        unit = sizes.log().mean(1, keepdim=True).exp()
        balance = (unit / sizes).sqrt()
        if condition.size > 1:
            factors = [balance[:, i, None] * balance[:, j, None] for i, j in pairs]
            forms = [
                Form(form.offset * f, {key: p * f[..., None] for key, p in form.parts.items()})
                for form, f in zip(forms, factors)
            ]
        return cls(condition, points, forms, balance, unit, chosen)

    def list_other_points(self) -> Tensor:
        left = torch.ones(len(self.points), dtype=torch.bool, device=self.points.device)
        return left.index_fill_(0, self.chosen, False).nonzero()[:, 0]

    def compute_required_change(self) -> Tensor:
        """`(B, 1)`: how far f must move from its centre for the diagonal to be non-negative."""
        size = self.condition.size
        diagonal = (self.entries[i * size - i * (i - 1) // 2] for i in range(size))
        lows = torch.broadcast_tensors(*(form.offset.amin(1, keepdim=True) for form in diagonal))
        return -torch.stack(lows).amin(0) / self.unit

    def _select_rows(self, index: Tensor, mixing: Tensor) -> Form:
        forms = [form.map_rows(lambda rows: rows[:, index]) for form in self.entries]
        return interleave(forms, mixing, len(index))

    def write(
        self,
        assembly: Assembly,
        kernel: Kernel,
        target_scale: Tensor,
        penalty: Tensor,
        bound: Tensor | None,
    ) -> None:
        """Add the equalities, the other points' inequalities and the bound on the trace."""
        size, constraint_index, device = (
            self.condition.size,
            self.condition.constraint_index,
            self.points.device,
        )
        unit, others = self.unit.detach(), self.list_other_points()
        if len(others):
            inequalities = self._select_rows(others, get_matrix_cone(size, device).mixing)
            assembly.add_inequality(inequalities.scale(1 / unit), constraint_index, size)
        self.factor = factorise_gram(kernel, self.points[self.chosen])
        features = _combine_directions(self.factor, size)
        form = self._select_rows(self.chosen, _get_directions(size, device)[1])
        form.offset = form.offset + EQUALITY_TOLERANCE * target_scale * self.unit
        # A bound far from the data would otherwise make the operator huge.
        self.scale = unit.maximum((form.offset.amax(1, keepdim=True) / target_scale).detach())
        if assembly.slack and bound is None:
            form.add(assembly.slack, unit.unsqueeze(-1))
        if bound is not None:
            # The trace is the sum of the values along any orthonormal axes. Oblique ones, in three
            # dimensions or more, are independent of the points' rows.
            features = pad(features, (0, max(0, 3 - features.shape[1])))
            axes = _build_oblique_axes(features.shape[1], device)
            shares = assembly.add_variables(len(axes))
            eye = torch.eye(len(axes), dtype=torch.float64, device=device)
            values = Form(unit.new_zeros(1, 1), {shares: self.scale.unsqueeze(-1) * eye})
            form = concatenate([form, values], [len(features), len(axes)])
            features = torch.cat([features, axes])
            total = self.scale.unsqueeze(-1).expand(-1, 1, len(axes))
            assembly.add_inequality(
                Form(bound, {shares: -total}).scale(1 / self.scale), constraint_index
            )
        self.segment = assembly.add_sum_of_squares(
            form, self.scale, features[None], penalty, constraint_index
        )

    def get_operator(self, attempt: Attempt) -> Tensor:
        """A, `(B, k, k)`, in the coordinates of `φ ⊗ v`."""
        assert self.segment and self.scale is not None
        side = len(self.chosen) * self.condition.size
        scaled = attempt.solution.outputs[self.segment.block][1][
            :, self.segment.group, :side, :side
        ]
        return scaled * (self.scale * attempt.scaling.variable).unsqueeze(-1)

    @torch.no_grad()
    def compute_misfit(self, attempt: Attempt, kernel: Kernel) -> Tensor:
        """`(B, others)`: how far each other point is from its equality, on the data's scale."""
        assert self.factor is not None and self.scale is not None
        size, others, z = self.condition.size, self.list_other_points(), attempt.z
        form = self._select_rows(others, _get_directions(size, z.device)[1])
        values = form.evaluate(
            {columns: z[:, columns.start : columns.stop] for columns in form.parts}
        )
        features = evaluate_features(
            kernel, self.points[self.chosen], self.factor, self.points[others]
        )
        features = _combine_directions(features, size)
        gaps = ((features @ self.get_operator(attempt)) * features).sum(-1) - values
        gaps = gaps.abs().unflatten(1, (len(others), -1)).amax(-1)
        return gaps / (self.scale * attempt.scaling.variable)


def _build_oblique_axes(count: int, device: torch.device) -> Tensor:
    """An orthogonal matrix without zeros: the cosine transform of type four."""
    middles = torch.arange(count, dtype=torch.float64, device=device) + 0.5
    return (torch.pi / count * middles.outer(middles)).cos() * (2 / count) ** 0.5
