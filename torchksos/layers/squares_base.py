"""What the layers that solve one sum of squares share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchksos.errors import Error, SolverError
from torchksos.kernels.base import Kernel
from torchksos.kernels.radial import Gaussian
from torchksos.objectives.dataset import broadcast_batches
from torchksos.parameters import Positive
from torchksos.programs.conic import AffineMap, Block, ConicProgram
from torchksos.solvers import Solution, Solver, as_solver
from torchksos.tables import ColumnSchema, check_finite, read_numbers, read_table
from torchksos.tensors import as_float64

# Training changes a bandwidth by at most this factor, in either direction.
_MAX_LEARNED_FACTOR = 100


class SquaresLayer(nn.Module):
    """A kernel, a trace penalty, a solver and a rule for failures."""

    def __init__(
        self,
        kernel: Kernel | None,
        trace_penalty: Any,
        solver: Solver | str,
        on_failure: str,
        learn: bool,
    ) -> None:
        super().__init__()
        self.kernel = validate_kernel("kernel", kernel, learn)
        self.trace_penalty = create_penalty("trace_penalty", trace_penalty, learn)
        if on_failure not in ("raise", "mask"):
            raise ValueError(f"on_failure must be 'raise' or 'mask', not {on_failure!r}.")
        self.solver, self.on_failure = as_solver(solver), on_failure

    def check_solved(self, solved_mask: Tensor) -> Tensor:
        """Raise `SolverError` for the first unsolved problem, unless failures are masked."""
        return self.check_problems(
            solved_mask,
            lambda _: SolverError(
                "The solver found no answer that passes its checks. Narrow the bandwidth, or move "
                "the penalties towards their defaults."
            ),
        )

    def check_problems(
        self, valid_mask: Tensor, build_error: Callable[[tuple[int, ...]], Error]
    ) -> Tensor:
        """Raise `build_error(index)` for the first invalid problem, unless failures are masked."""
        if self.on_failure == "raise" and not valid_mask.all():
            index = tuple((~valid_mask).nonzero()[0].tolist())
            error = build_error(index)
            if index:
                element = index[0] if len(index) == 1 else index
                error.args = (f"{error} The failure is in batch element {element}.",)
            raise error
        return valid_mask

    def extra_repr(self) -> str:
        return f"solver={self.solver}"


def validate_kernel(name: str, kernel: object, learn: bool) -> Kernel:
    """The scalar kernel that an argument gives; `Gaussian()` for None."""
    if kernel is not None and not isinstance(kernel, Kernel):
        raise TypeError(f"{name} must be one scalar kernel such as Gaussian(), not {kernel!r}.")
    return kernel or Gaussian(learn=learn)


def create_penalty(name: str, value: Any, learn: bool) -> Positive:
    penalty = Positive(name, value, learn=learn, zero=True)
    if penalty.theta.ndim:
        raise ValueError(f"{name} must be one number.")
    return penalty


def _convert_finite(tensor: Tensor, name: str) -> tuple[Tensor, torch.dtype]:
    """The tensor in float64, and the dtype of results."""
    if not tensor.numel() or not tensor.ndim:
        raise ValueError(f"{name} needs at least one row, but has the shape {tuple(tensor.shape)}.")
    if not tensor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinite values: drop those rows.")
    return tensor.double(), tensor.dtype if tensor.is_floating_point() else torch.float64


def read_points(value: Any, name: str) -> tuple[Tensor, torch.dtype, ColumnSchema | None]:
    """Points `(..., N, d)` in float64, the dtype of results, and the columns of labelled input."""
    tensor, schema = read_table(value, name)
    if schema is not None:
        check_finite(tensor, schema, name)
    points, dtype = _convert_finite(tensor, name)
    return points.unsqueeze(-1) if points.ndim == 1 else points, dtype, schema


def read_values(value: Any, name: str, x: Tensor) -> tuple[Tensor, torch.dtype]:
    """One number `(..., N)` for each of the points x, with the whole batch's leading axes."""
    values, dtype = _convert_finite(read_numbers(value, name), name)
    if values.shape[-1] != x.shape[-2]:
        raise ValueError(
            f"{name} must be (..., {x.shape[-2]}), one for each row of x, but has the shape "
            f"{tuple(values.shape)}."
        )
    batch = broadcast_batches([x.shape[:-2], values.shape[:-1]])
    return values.to(x.device).expand(*batch, -1), dtype


def has_default_bandwidth(kernel: Kernel) -> bool:
    return kernel.bandwidth.reference is None


def bind_kernel(kernel: Kernel, x: Tensor, default: float, *, learned: bool = True) -> Kernel:
    """A snapshot of the kernel for points like x, with `default` for a missing bandwidth.

    With `learned=False` the trained factor is left out, so that a bandwidth search cannot undo it.
    """
    inputs = x.shape[-1]
    if kernel.bandwidth.theta.numel() not in (1, inputs):
        raise ValueError(
            f"{type(kernel).__name__} has {kernel.bandwidth.theta.numel()} bandwidths, but there "
            f"are {inputs} inputs."
        )
    given = kernel.bandwidth.reference
    scale = as_float64(default / kernel.relative_length if given is None else given, x.device)
    if learned:
        limits = scale / _MAX_LEARNED_FACTOR, scale * _MAX_LEARNED_FACTOR
        scale = kernel.bandwidth(scale).clamp(*limits)
    scale = scale.expand(inputs)
    return kernel.placed(scale, torch.zeros_like(scale))


def build_squares_block(matrix: Tensor, offset: Tensor, features: Tensor, penalty: Tensor) -> Block:
    """`matrix @ z + offset = diag(Φ X Φᵀ)`, from tensors `(B, m, n)`, `(B, m)` and `(B, m, k)`."""
    rows = AffineMap(matrix.unsqueeze(1), offset.unsqueeze(1))
    return Block("squares", rows, (features.unsqueeze(1), penalty.reshape(-1, 1, 1)))


def solve_squares(
    solver: Solver,
    quadratic: Tensor,
    linear: Tensor,
    *blocks: Block,
    equalities: AffineMap | None = None,
    barrier: float = 1e-9,
    constant: Tensor | None = None,
) -> Solution:
    """Solve a program whose values are near one. `barrier` is also relative to the objective."""
    constant = linear.new_zeros(1) if constant is None else constant.detach().flatten()
    return solver.solve(
        ConicProgram(quadratic, linear, constant, blocks, equalities, barrier, barrier)
    )
