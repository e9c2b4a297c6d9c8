"""Independent evidence on vector fields: Gram matrices by autograd, and plain cvxpy."""

import cvxpy as cp
import numpy as np
import torch


def create_gaussian_kernel(bandwidth):
    bandwidth = torch.as_tensor(bandwidth, dtype=torch.float64)
    return lambda x, z: (-0.5 * ((x - z) / bandwidth).square().sum()).exp()


def create_diagonal_kernel(k):
    return lambda x, z: k(x, z) * torch.eye(len(x), dtype=x.dtype)


def create_curl_free_kernel(bandwidth):
    mixed = torch.func.jacrev(torch.func.grad(create_gaussian_kernel(bandwidth), 0), 1)
    scale = 1 / np.mean(np.asarray(bandwidth) ** -2.0)
    return lambda x, z: scale * mixed(x, z)


def create_divergence_free_kernel(bandwidth):
    def kernel(x, z):
        mixed = create_curl_free_kernel(bandwidth)(x, z)
        return (mixed.trace() * torch.eye(len(x), dtype=x.dtype) - mixed) / (len(x) - 1)

    return kernel


def symmetrise_kernel(kernel, sign):
    return lambda x, z: (kernel(x, z) + sign * kernel(x, -z)) / 2


def solve_field(kernel, x, y, ridge, points, inward, zero_indices=()):
    """The least mean loss with `⟨inward, f⟩ ≥ 0` at the points, and f = 0 at `zero_indices`.

    The centres are all the points, so this is the exact optimum. There is no intercept.
    """
    centres, inputs = torch.cat([x, points]), x.shape[1]
    blocks = torch.vmap(torch.vmap(kernel, (None, 0)), (0, None))(centres, centres)
    gram = blocks.transpose(1, 2).reshape(centres.numel(), -1).numpy()
    eigenvalues, vectors = np.linalg.eigh(gram)
    root = (vectors * eigenvalues.clip(0) ** 0.5)[:, eigenvalues > 1e-12 * eigenvalues[-1]]
    at_samples, at_points = np.split(root.reshape(len(centres), inputs, -1), [len(x)])
    w = cp.Variable(root.shape[1])
    loss = cp.sum_squares(at_samples.reshape(y.numel(), -1) @ w - y.flatten().numpy()) / len(x)
    constraints = (
        [np.einsum("md,mdr->mr", inward.numpy(), at_points) @ w >= 0] if len(points) else []
    )
    constraints += [at_points[index] @ w == 0 for index in zero_indices]
    return cp.Problem(cp.Minimize(loss + ridge * cp.sum_squares(w)), constraints).solve(cp.CLARABEL)


def sample_polygon(corners, count):
    """Points along each side of an anticlockwise polygon, ends included, and inward normals."""
    corners = torch.tensor(corners, dtype=torch.float64)
    sides = corners.roll(-1, 0) - corners
    fractions = torch.linspace(0, 1, count, dtype=torch.float64)[:, None]
    points = corners[:, None] + fractions * sides[:, None]
    inward = sides.flip(-1) * torch.tensor([-1, 1]) / sides.norm(dim=-1, keepdim=True)
    return points.flatten(0, 1), inward.repeat_interleave(count, 0)


def sample_rotating_field(sample_count, lower=-1.0, inputs=2):
    """Noisy samples of a field that rotates and flows outward."""
    x = lower + (1 - lower) * torch.rand(sample_count, inputs, dtype=torch.float64)
    rotation = x.roll(1, -1) * torch.tensor([1.0, -1.0]).repeat(inputs)[:inputs]
    return x, (2 * x).sin() + 0.5 * rotation + 0.05 * torch.randn_like(x)


def assert_gradients(function, *inputs):
    """Each input's gradient agrees with a central difference along a random direction."""
    leaves = [value.detach().clone().requires_grad_() for value in inputs]
    for index, gradient in enumerate(torch.autograd.grad(function(*leaves), leaves)):
        step = 1e-4 * torch.randn_like(gradient) * inputs[index].abs().mean()
        with torch.no_grad():
            high, low = (
                function(*inputs[:index], inputs[index] + sign * step, *inputs[index + 1 :])
                for sign in (1, -1)
            )
        error = (high - low) / 2 - (gradient * step).sum()
        assert error.abs() <= 1e-3 * (gradient * step).norm(), index
