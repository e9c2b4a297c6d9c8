"""A problem's cost, and the cones of its norms, as the part of a `ConicProgram` of size one."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchksos.objectives.problem import Problem
from torchksos.programs.conic import AffineMap, Block, ConicProgram
from torchksos.tensors import get_constant

#: The share of the ridge that falls on a norm's variable t. It pins t to the norm, and leaves the
#: optimum as it is.
NORM_RIDGE_SHARE = 1e-3
#: The share of the ridge that keeps an intercept without a cost finite under the barrier.
INTERCEPT_RIDGE_SHARE = 1e-8
#: No residual reaches a kink this far out, and its steep sides would stall the solver.
MAX_HINGE_DISTANCE = 1e4

#: For some columns, the variable t with `‖z[columns]‖ ≤ t`.
type Norms = dict[range, range]


@dataclass(frozen=True)
class Scaling:
    """The user's variables are `variable × z`, and the user's objective `objective × value`.

    Both are `(B, 1)` and have no gradients.
    """

    variable: Tensor
    objective: Tensor

    def scale_rows(self, rows: AffineMap) -> AffineMap:
        return AffineMap(rows.matrix, rows.offset / self.variable.unsqueeze(-1), rows.columns)


def build_objective(
    problem: Problem, size: int, norms: Norms, scaling: Scaling, coefficient_penalty: float
) -> ConicProgram:
    """The objective over `size` variables, with the norms' cones and the loss's hinge as blocks.

    Args:
        coefficient_penalty: The share of the ridge that falls on the sections' coefficients.
    """
    space, cost, count, scale = problem.space, problem.cost, problem.count, scaling.variable
    # A loss that is quadratic in y keeps its Hessian, so a batch can share it.
    curvature = 2.0 if cost.squared else 2 * scale**2 / scaling.objective
    ridge = cost.ridge.unsqueeze(-1) * curvature
    shares = get_constant(_compute_ridge_shares(problem, size, norms), problem.device)
    diagonal = ridge * shares
    linear: Tensor | float = 0.0
    constant: Tensor | float = 0.0
    if cost.intercept_ridge is not None and space.intercept:
        padding = (space.size - space.outputs, size - space.size)
        penalty = pad(
            (cost.intercept_ridge.view(1, 1) * curvature).expand(-1, space.outputs), padding
        )
        centre = pad(cost.centre / scale, padding)
        diagonal, linear = diagonal + penalty, penalty * centre
        constant = 0.5 * (linear * centre).sum(1)
    blocks = [_build_norm_cones(norms, ridge.detach())] if norms else []
    if cost.squared is not None:
        gram, moment = _scatter_statistics(problem, size, *cost.squared[:2])
        quadratic = torch.add(diagonal.diag_embed(), gram, alpha=2)
        linear = moment * (-2 / scale) if isinstance(linear, float) else linear - 2 * moment / scale
        constant = (cost.squared[2].detach() / scaling.objective).sum(1) + constant
    else:
        quadratic, linear = diagonal.diag_embed(), linear + ridge.new_zeros(count, size)
        constant = constant + ridge.new_zeros(count)
    if not cost.is_separable and space.intercept:
        centring = (
            torch.eye(space.outputs, dtype=ridge.dtype, device=ridge.device) - 1 / space.outputs
        )
        centring = pad(centring, (space.size - space.outputs, size - space.size) * 2)
        quadratic = quadratic + ridge.unsqueeze(-1) * centring
    if coefficient_penalty:
        coefficients = _compute_coefficient_gram(problem, size)
        quadratic = quadratic + coefficient_penalty * ridge.unsqueeze(-1) * coefficients
    if cost.hinge is not None:
        blocks.append(_scale_hinge(cost.hinge, scaling))
    linear = linear if len(linear) == count else linear.expand(count, -1)
    return ConicProgram(quadratic, linear, constant, tuple(blocks))


def _scatter_statistics(
    problem: Problem, size: int, gram: Tensor, moment: Tensor
) -> tuple[Tensor, Tensor]:
    """Each output's Gram matrix and moment, added up at its variables."""
    if gram.shape[-1] == size and moment.shape[1] == 1:
        return gram.squeeze(1), moment.squeeze(1)
    columns = problem.get_loss_columns()
    entries = (columns[:, :, None] * size + columns[:, None]).flatten()
    gram, moment = gram.expand(-1, len(columns), -1, -1).flatten(1), moment.flatten(1)
    matrix = gram.new_zeros(len(gram), size * size).index_add_(1, entries, gram)
    vector = moment.new_zeros(len(moment), size).index_add_(1, columns.flatten(), moment)
    return matrix.view(-1, size, size), vector


def _compute_ridge_shares(problem: Problem, size: int, norms: Norms) -> tuple[float, ...]:
    space = problem.space
    shares = [1.0] * (space.latents * space.rank)
    shares += [INTERCEPT_RIDGE_SHARE * (problem.cost.power is None)] * (space.size - len(shares))
    shares += [0.0] * (size - space.size)
    for columns, norm in norms.items():
        if space.get_summand(columns):
            shares[columns.start : columns.stop] = [1 - NORM_RIDGE_SHARE] * len(columns)
        shares[norm.start] = (
            NORM_RIDGE_SHARE if space.get_summand(columns) else INTERCEPT_RIDGE_SHARE
        )
    return tuple(shares)


def _compute_coefficient_gram(problem: Problem, size: int) -> Tensor:
    """The matrix of `Σ (rounding · ‖coefficients‖)²` over the summands, `(B, n, n)`."""
    space = problem.space
    total = problem.cost.ridge.new_zeros(
        max(len(s.basis.transform) for s in space.summands), size, size
    )
    for index, summand in enumerate(space.summands):
        transform = summand.basis.transform * (summand.gain * summand.basis.rounding)
        gram = transform.mT @ transform
        for latent in range(space.latents):
            columns = space.weight_columns(latent, index)
            total[:, columns.start : columns.stop, columns.start : columns.stop] = gram
    return total


def _scale_hinge(hinge: Block, scaling: Scaling) -> Block:
    above, below, softness = hinge.parameters
    factor = (scaling.variable / scaling.objective).unsqueeze(-1)
    softness = softness / (factor * scaling.variable.unsqueeze(-1))
    max_slope = MAX_HINGE_DISTANCE / softness.detach()
    above, below = (above * factor).minimum(max_slope), (below * factor).minimum(max_slope)
    return Block("hinge", scaling.scale_rows(hinge.rows), (above, below, softness))


def _build_norm_cones(norms: Norms, ridge: Tensor) -> Block:
    size = 1 + max(map(len, norms))
    columns = [[*norm, *span] for span, norm in norms.items()]
    used = ridge.new_tensor([[1.0] * len(c) + [0.0] * (size - len(c)) for c in columns])
    index = torch.tensor([c + c[:1] * (size - len(c)) for c in columns], device=ridge.device)
    matrix = torch.diag_embed(used * ridge.sqrt().unsqueeze(-1))
    return Block("lorentz", AffineMap(matrix, ridge.new_zeros(1, 1, size), index), size=size)


def build_elastic_objective(problem: Problem, size: int, slack: range) -> ConicProgram:
    """The objective that is just the non-negative variable `slack`."""
    identity = torch.eye(size, dtype=torch.float64, device=problem.device)
    unit = identity[None, slack.start]
    positive = Block("orthant", AffineMap(unit[None, None], identity.new_zeros(1, 1, 1)))
    return ConicProgram(
        1e-11 * identity[None],
        unit.expand(problem.count, -1),
        identity.new_zeros(1),
        (positive,),
        barrier=1e-13,
        relative_barrier=1e-7,
    )
