"""The cvxpylayers solver."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchksos.arrays import convert_like, to_numpy
from torchksos.errors import TooLargeError
from torchksos.programs.conic import Block, ConicProgram
from torchksos.solvers.base import Solution, Solver, make_status, retry_failures
from torchksos.solvers.central_path import initialise_near_solution, run_interior_point
from torchksos.solvers.contacts import polish_contacts
from torchksos.solvers.least_distance import LeastDistance, encode_status
from torchksos.solvers.newton import Equalities, Point

#: The most parameters × rows, past which an engine takes minutes.
MAX_COMPILED_SIZE = 4e9
#: The most parameters × variables of the objective, which cvxpy holds as a dense array.
MAX_DENSE_SIZE = 2.5e8
#: The offset, and the hinge parameters, of the rows that only pad a block.
_PADDING_VALUE = 1e-2


def count_row_parameters(block: Block) -> int:
    """How many numbers cvxpylayers holds for each row of the block."""
    products = block.parameters[0].shape[-1] ** 2 if block.kind == "squares" else 0
    return block.rows.matrix.shape[-1] + products


@dataclass(frozen=True)
class CvxpyLayersSolver(Solver):
    """Solves through a cached `CvxpyLayer`, one problem at a time on the CPU.

    Moreau solves a quadratic program in its active-set mode, whose verified answer is returned.
    The answer to any other program is centred by a few Newton steps, which verify it and put it
    where the adjoint is exact.

    Args:
        engine: `"moreau"` or `"diffcp"`.
        tolerance: The interior-point engines' tolerance for the gap and the residuals.
        max_iterations: An answer that needs more Newton steps is rejected.
    """

    engine: Literal["moreau", "diffcp"] = "moreau"
    tolerance: float = 1e-9
    max_iterations: int = 60

    def __post_init__(self) -> None:
        if self.engine not in ("moreau", "diffcp"):
            raise ValueError(f"engine must be 'moreau' or 'diffcp', not {self.engine!r}.")

    def run(self, program: ConicProgram, warm_start: Solution | None) -> Solution:
        _validate_size(program)
        whitened = LeastDistance.from_program(program, warm_start)
        if whitened is None or self.engine != "moreau":
            return polish_contacts(program, self._run_interior_point(program), whitened)
        v, y, converged = self.call_active_set(whitened)
        codes = encode_status(converged & whitened.verify(v, y))
        status = make_status(program, 0, "cvxpylayers", self.engine)
        solution = whitened.make_solution(v, y, codes, status)
        solution = retry_failures(solution, program, self._run_interior_point)
        return polish_contacts(program, solution, whitened)

    def _run_interior_point(self, program: ConicProgram) -> Solution:
        iterate = initialise_near_solution(program, self.call_interior_point(program))
        solution = run_interior_point(iterate, self.max_iterations)
        status = replace(solution.status, solver="cvxpylayers", engine=self.engine)
        return replace(solution, status=status)

    def call_active_set(self, program: LeastDistance) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Moreau's v and multipliers, and whether it reports that each problem is solved."""
        from torchksos.solvers.cvxpy_model import call_least_distance_layer

        rows, offsets = to_numpy(program.whiten_rows()), to_numpy(program.offset)
        (count, row_count), size = offsets.shape, rows.shape[-1]
        data = np.zeros((count, _round_size(row_count, 32), _round_size(size, 4) + 1))
        data[:, :row_count, :size], data[:, :row_count, -1] = rows, offsets
        data[:, row_count:, 0], data[:, row_count:, -1] = 1, np.abs(offsets).max() + 1e6
        v, y, converged = map(np.array, zip(*map(call_least_distance_layer, data)))
        v, y = (convert_like(a, program.offset) for a in (v[:, :size], y[:, :row_count]))
        return v, y, converged

    def call_interior_point(self, program: ConicProgram) -> Point:
        """The primal-dual point as cvxpylayers gives it, with its own gradients."""
        from torchksos.solvers.cvxpy_model import BlockShape, call_conic_layer

        count, size = program.linear.shape
        data, shapes = [self._encode_quadratic(program.quadratic), program.linear], []
        for block in program.blocks:
            smooth = _is_smooth(block)
            tensors, columns = _encode_block(block, smooth), block.rows.columns
            cone_size = block.parameters[0].shape[-1] if block.kind == "squares" else block.size
            for group, read in enumerate([range(size)] if columns is None else columns.tolist()):
                data += [tensor[:, group % tensor.shape[1]] for tensor in tensors]
                shapes.append(
                    BlockShape(block.kind, tensors[0].shape[2], tuple(read), cone_size, smooth)
                )
        equality_count = 0
        if program.equalities is not None:
            equalities = Equalities(program.equalities)
            data += [equalities.matrix, equalities.offset]
            equality_count = equalities.matrix.shape[1]
        key = (size, tuple(shapes), equality_count, self.engine, self.tolerance)
        answers = [
            call_conic_layer(key, [tensor[index % len(tensor)] for tensor in data])
            for index in range(count)
        ]
        results = (torch.stack(a).to(program.linear).nan_to_num(0, 0, 0) for a in zip(*answers))
        z, states = next(results), []
        for block in program.blocks:
            result_count = 2 if block.kind == "squares" else 1
            groups = [
                [next(results) for _ in range(result_count)] for _ in range(block.rows.groups)
            ]
            y, *others = (torch.stack(parts, 1) for parts in zip(*groups))
            states.append((y[..., : block.rows.matrix.shape[-2]], *others))
        return Point(z, tuple(states))

    def _encode_quadratic(self, quadratic: Tensor) -> Tensor:
        if self.engine == "moreau":
            return quadratic
        shift = 1e-12 * (1 + quadratic.diagonal(dim1=-2, dim2=-1))
        return torch.linalg.cholesky(quadratic + torch.diag_embed(shift)).mT


def _round_size(size: int, multiple: int) -> int:
    """The size rounded up, so that a moving bandwidth reuses compiled layers."""
    return size + -size % max(multiple, 2 ** (size.bit_length() - 3))


def _is_smooth(block: Block) -> bool:
    return block.kind == "hinge" and bool(block.parameters[2].any())


def _encode_block(block: Block, smooth: bool) -> list[Tensor]:
    """The block's tensors in the order of its cvxpy parameters, each `(B, K, …)`."""
    matrix, offset = block.rows.matrix, block.rows.offset
    if block.kind == "squares":
        features, penalty = block.parameters
        products = (features.unsqueeze(-1) * features.unsqueeze(-2)).flatten(-2)
        return [matrix, offset, products, penalty]
    if block.kind not in ("orthant", "hinge"):
        return [matrix, offset]
    row_count, vectors = matrix.shape[-2], [offset]
    if block.kind == "hinge":
        above, below, softness = (p.expand(-1, -1, row_count) for p in block.parameters)
        vectors += [above, below, softness.sqrt()] if smooth else [above, below]
    extra = _round_size(row_count, 8) - row_count
    padded = (pad(vector, (0, extra), value=_PADDING_VALUE) for vector in vectors)
    return [pad(matrix, (0, 0, 0, extra)), *padded]


def _validate_size(program: ConicProgram) -> None:
    blocks = [(block, block.rows.count_rows()) for block in program.blocks]
    parameters = sum(count * count_row_parameters(block) for block, count in blocks)
    operators = sum(
        b.rows.groups * count_row_parameters(b) for b, _ in blocks if b.kind == "squares"
    )
    smooth = sum(count for block, count in blocks if _is_smooth(block))
    slow = parameters * (program.count_rows() + 10 * operators) > MAX_COMPILED_SIZE
    if slow or parameters * (program.linear.shape[1] + smooth) > MAX_DENSE_SIZE:
        raise TooLargeError(
            f"A program of {program.count_rows():,} rows and {parameters:,} numbers is too large "
            "for cvxpylayers to compile. Use solver='auto' or solver='torch'."
        )
