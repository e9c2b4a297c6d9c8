"""A `ConicProgram`'s shape as a compiled `CvxpyLayer`. Importing this module imports cvxpy."""

import os
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import cvxpy as cp
import moreau
import numpy as np
import torch
from cvxpylayers.torch import CvxpyLayer
from torch import Tensor

from torchksos.programs.conic import Kind, packing
from torchksos.solvers.active_set import ACTIVE_SET_TOLERANCE, ITERATIONS_PER_VARIABLE

MAX_COMPILED_LAYERS = 40
#: Moreau can stall just short of its tolerance, at a point that Newton's steps then finish.
MAX_ENGINE_ITERATIONS = 50

# Neither cvxpy's compiler nor an engine's solver object is thread-safe.
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class BlockShape(NamedTuple):
    kind: Kind
    rows: int
    columns: tuple[int, ...]
    size: int
    #: A hinge's quadratic part, which pinball costs lack.
    smooth: bool


class _Model:
    """A problem under construction. Each block's outputs are its multipliers."""

    def __init__(self) -> None:
        self.parameters: list[Any] = []
        self.outputs: list[Any] = []
        self.constraints: list[Any] = []
        self.cost: Any = 0

    def add_parameter(self, *shape: int, **properties: Any) -> Any:
        self.parameters.append(cp.Parameter(shape, **properties))
        return self.parameters[-1]

    def add_linear_cost(self, linear: Any) -> None:
        """cvxpy holds a dense array of the objective's variables × all parameters, so add one."""
        total = cp.Variable()
        self.constraints.append(total == linear)
        self.cost += total

    def add_constraint(self, constraint: Any) -> None:
        self.constraints.append(constraint)
        self.outputs += constraint.dual_variables


def _add_orthant(model: _Model, u: Any, shape: BlockShape) -> None:
    model.add_constraint(u >= 0)


def _add_lorentz(model: _Model, u: Any, shape: BlockShape) -> None:
    # A variable between the rows and the cones makes their multipliers one plain vector.
    slack = cp.Variable(shape.rows)
    model.add_constraint(slack == u)
    cones = cp.reshape(slack, (shape.size, -1), order="F")
    model.constraints.append(cp.SOC(cones[0], cones[1:], axis=0))


def _add_semidefinite(model: _Model, u: Any, shape: BlockShape) -> None:
    pack = packing(shape.size, torch.empty(0, dtype=torch.float64)).numpy()
    matrices = [cp.Variable((shape.size,) * 2, PSD=True) for _ in range(shape.rows // len(pack))]
    model.add_constraint(cp.hstack([pack @ cp.vec(matrix, order="F") for matrix in matrices]) == u)


def _add_hinge(model: _Model, u: Any, shape: BlockShape) -> None:
    a, b = cp.Variable(shape.rows, nonneg=True), cp.Variable(shape.rows, nonneg=True)
    model.add_linear_cost(model.add_parameter(shape.rows) @ a + model.add_parameter(shape.rows) @ b)
    parts = a - b
    if shape.smooth:
        e = cp.Variable(shape.rows)
        model.cost += 0.5 * cp.sum_squares(e)
        parts += cp.multiply(model.add_parameter(shape.rows), e)
    model.add_constraint(parts == u)


def _add_squares(model: _Model, u: Any, shape: BlockShape) -> None:
    operator = cp.Variable((shape.size, shape.size), symmetric=True)
    model.constraints.append(operator >> 0)
    products = model.add_parameter(shape.rows, shape.size**2)
    model.add_linear_cost(model.add_parameter(1)[0] * cp.trace(operator))
    model.add_constraint(products @ cp.vec(operator, order="F") == u)
    model.outputs.append(operator)


_MODELS: dict[Kind, Callable[[_Model, Any, BlockShape], None]] = {
    "orthant": _add_orthant,
    "lorentz": _add_lorentz,
    "semidefinite": _add_semidefinite,
    "hinge": _add_hinge,
    "squares": _add_squares,
}


# A CvxpyLayer can be neither copied nor pickled, so it lives here and never in a module.
@lru_cache(maxsize=MAX_COMPILED_LAYERS)
def compile_conic_layer(
    size: int, blocks: tuple[BlockShape, ...], equalities: int, engine: str, tolerance: float
) -> CvxpyLayer:
    """The layer from P (diffcp: its factor), q and each block's data to z and the multipliers."""
    model, z = _Model(), cp.Variable(size)
    limits = dict.fromkeys(("tol_gap_abs", "tol_gap_rel", "tol_feas"), tolerance)
    options: dict[str, object] = {"max_iter": MAX_ENGINE_ITERATIONS}
    if engine == "moreau":
        model.cost = 0.5 * cp.quad_form(z, model.add_parameter(size, size, PSD=True))
        options |= {"solver": "ipm", "ipm_settings": limits}
    else:
        model.cost = 0.5 * cp.sum_squares(model.add_parameter(size, size) @ z)
        options |= {"solve_method": "Clarabel", **limits}
    model.cost += model.add_parameter(size) @ z
    for shape in blocks:
        read = z if shape.columns == tuple(range(size)) else z[list(shape.columns)]
        u = model.add_parameter(shape.rows, len(shape.columns)) @ read + model.add_parameter(
            shape.rows
        )
        _MODELS[shape.kind](model, u, shape)
    if equalities:
        matrix, offset = model.add_parameter(equalities, size), model.add_parameter(equalities)
        model.constraints.append(matrix @ z + offset == 0)
    problem = cp.Problem(cp.Minimize(model.cost), model.constraints)
    return CvxpyLayer(
        problem, model.parameters, [z, *model.outputs], solver=engine.upper(), solver_args=options
    )


# The threads of Moreau's interior-point solver do not exist in a forked child.
os.register_at_fork(after_in_child=compile_conic_layer.cache_clear)


def call_conic_layer(
    key: tuple[int, tuple[BlockShape, ...], int, str, float], data: list[Tensor]
) -> tuple[Tensor, ...]:
    """One problem's z and multipliers, from the layer that `compile_conic_layer(*key)` gives."""
    tracked = torch.is_grad_enabled()
    with _lock, torch.inference_mode(False), torch.set_grad_enabled(tracked):
        return compile_conic_layer(*key)(*(tensor.cpu().clone() for tensor in data))


@lru_cache(maxsize=MAX_COMPILED_LAYERS)
def compile_least_distance_layer(row_count: int, size: int) -> CvxpyLayer:
    """The layer of `min ½‖v‖²` subject to `rows @ (v, 1) ≥ 0`, from the flattened rows."""
    v, data = cp.Variable(size), cp.Parameter(row_count * (size + 1))
    rows = cp.reshape(data, (row_count, size + 1), order="C")
    constraint = rows[:, :size] @ v + rows[:, size] >= 0
    settings = moreau.ActiveSetSettings(
        primal_tol=ACTIVE_SET_TOLERANCE, iter_limit=ITERATIONS_PER_VARIABLE * (size + 10)
    )
    return CvxpyLayer(
        cp.Problem(cp.Minimize(0.5 * cp.sum_squares(v)), [constraint]),
        [data],
        [v, *constraint.dual_variables],
        solver="MOREAU",
        solver_args={"solver": "active_set", "active_set_settings": settings},
    )


def call_least_distance_layer(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """v, the multipliers, and whether Moreau's status says that it solved the problem."""
    with _lock, torch.inference_mode(False), torch.no_grad():
        layer = compile_least_distance_layer(len(rows), rows.shape[1] - 1)
        v, y = layer(torch.from_numpy(rows.ravel()))
        context: Any = layer.ctx.solver_ctx
        (status,) = context.get_torch_solver("cpu").info.status
    return v.numpy(), y.numpy(), status == moreau.SolverStatus.Solved
