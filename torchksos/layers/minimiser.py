"""The point at which a sum of squares is least, by a projected Newton method."""

import torch
from torch import Tensor

from torchksos.features.clusters import gather_points
from torchksos.features.squares import evaluate_features
from torchksos.sum_of_squares import SumOfSquares

# Newton's method starts from this many samples of least value, and as many of greatest weight.
_START_COUNT = 4
_MAX_ITERATIONS = 40
# In bandwidths: the step at which a start has converged, and the longest final step.
_STEP_TOLERANCE, _MAX_FINAL_STEP = 1e-5, 1e-3
_MIN_CURVATURE = 1e-9


def find_minimiser(model: SumOfSquares, values: Tensor, weights: Tensor) -> Tensor:
    """`(..., 1, d)`: where the model is least in the box around its centres, in its coordinates.

    `values` and `weights`, both `(..., M)`, are the function's values and the multipliers there.
    """
    if model.kernel.smoothness == 0:
        return _average_mode(model.centres, weights)
    lower, upper = model.centres.amin(-2, keepdim=True), model.centres.amax(-2, keepdim=True)
    scale, count = model.kernel.scale, min(_START_COUNT, values.shape[-1])

    def compute_step(u: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient, hessian = _compute_derivatives(model, u)
        free_mask = ((u > lower) | (gradient < 0)) & ((u < upper) | (gradient > 0))
        return value, _compute_newton_step(gradient, hessian, free_mask)

    with torch.no_grad():
        starts = torch.cat([(-values).topk(count)[1], weights.topk(count)[1]], -1)
        u = trial = gather_points(model.centres, starts)
        least, step = torch.full_like(u[..., :1], torch.inf), torch.zeros_like(u)
        for _ in range(_MAX_ITERATIONS):
            value, newton_step = compute_step(trial)
            improved_mask = value < least
            u, least = trial.where(improved_mask, u), value.minimum(least)
            newton_step = newton_step / (2 * newton_step.norm(dim=-1, keepdim=True)).clamp_min(1)
            step = newton_step.where(improved_mask, step / 4)
            trial = (u + step * scale).clamp(lower, upper)
            if step.abs().max() < _STEP_TOLERANCE:
                break
        u = gather_points(trial, least.argmin(-2))
    # One more step, from a point held fixed, has the minimiser's gradient.
    u = torch.where(u <= lower, lower, torch.where(u >= upper, upper, u))
    step = compute_step(u)[1]
    return u + scale * step * (step.detach().abs().amax(-1, keepdim=True) < _MAX_FINAL_STEP)


def _average_mode(centres: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean of the samples near that of greatest weight, for a non-smooth model."""
    count, inputs = centres.shape[-2:]
    mode = gather_points(centres, weights.argmax(-1, keepdim=True))
    distances = (centres - mode).detach().norm(dim=-1)
    neighbours = distances.topk(min(count, 4 * inputs), largest=False)[1]
    weights = weights.gather(-1, neighbours).clamp_min(1e-100)
    weights = weights / weights.sum(-1, keepdim=True)
    return weights.unsqueeze(-2) @ gather_points(centres, neighbours)


def _compute_derivatives(model: SumOfSquares, u: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The model's value, gradient and Hessian at points `(..., s, d)`, per bandwidth."""
    inputs, scale = u.shape[-1], model.kernel.scale
    with torch.enable_grad():
        # Each row of the Hessian has its own copy of the points, so one backward pass gives all.
        steps = u.new_zeros(*u.shape, inputs, requires_grad=True)
        copies = (u.unsqueeze(-2) + steps * scale).flatten(-3, -2)
        features = evaluate_features(model.kernel, model.centres, model.factor, copies)
        values = (features @ model.operator * features).sum(-1, keepdim=True)
        (gradients,) = torch.autograd.grad(values.sum(), steps, create_graph=True)
        gradient = gradients.diagonal(dim1=-2, dim2=-1)
        (hessian,) = torch.autograd.grad(gradient.sum(), steps, retain_graph=True)
    is_differentiable = torch.is_grad_enabled() and model.operator.requires_grad
    gradient = gradient if is_differentiable else gradient.detach()
    return values.detach()[..., ::inputs, :], gradient, hessian


def _compute_newton_step(gradient: Tensor, hessian: Tensor, free_mask: Tensor) -> Tensor:
    """A descent step along the free inputs, with the Hessian's eigenvalues made positive."""
    pair_mask = free_mask.unsqueeze(-1) & free_mask.unsqueeze(-2)
    values, vectors = torch.linalg.eigh(hessian * pair_mask + torch.diag_embed(~free_mask))
    curvatures = values.abs().clamp_min(_MIN_CURVATURE).unsqueeze(-2)
    return -(((gradient * free_mask).unsqueeze(-2) @ vectors / curvatures) @ vectors.mT)[..., 0, :]
