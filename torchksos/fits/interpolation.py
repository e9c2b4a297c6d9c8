"""Evaluating functions of one input at many points, from a table of polynomial pieces."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torchksos.features.basis import Pivoted
from torchksos.fits.outside import Expansion
from torchksos.fits.predictor import Predictor
from torchksos.kernels.base import Order
from torchksos.kernels.radial import Cauchy, Gaussian
from torchksos.tensors import apply_in_chunks

# With these the interpolation error is below 1e-11 ‖f‖, which is the rounding error of the kernel
# expansion itself.
DEGREE = 7
CELLS_PER_LENGTH = 7
# Further from the origin, in widths of the domain, the nodes are not representable accurately.
MAX_DOMAIN_OFFSET = 1e3

_NODES = 0.5 * (1 - np.cos(np.pi * np.arange(DEGREE + 1) / DEGREE))
_UNIT_NODES = torch.from_numpy(_NODES)
# From the values at the nodes to the coefficients of the powers of (u - 1/2), highest first.
_TO_COEFFICIENTS = torch.from_numpy(np.linalg.inv(np.vander(_NODES - 0.5)))
_IS_CONSTANT = (torch.arange(DEGREE + 1, device="cpu") == DEGREE).double().unsqueeze(-1)


def interpolate(predictor: Predictor) -> Expansion:
    """The predictor's expansion inside its domain, as an `Interpolant` where one is accurate."""
    cell_count, box = _count_cells(predictor), predictor.extension.box
    if not cell_count:
        return predictor.expansion
    return Interpolant(partial(_build_table, predictor.expansion, box, cell_count), box)


def _count_cells(predictor: Predictor) -> int:
    """The number of pieces that represent the functions to rounding; 0 if no number is known to."""
    extension = predictor.extension
    if predictor.inputs > 1 or "expansion" in extension.rule.modes:
        return 0
    for basis in predictor.bases:
        if type(basis) is not Pivoted or type(basis.kernel) not in (Gaussian, Cauchy):
            return 0
    (low,), (high,) = extension.domain.low, extension.domain.high
    if max(abs(low), abs(high)) > MAX_DOMAIN_OFFSET * (high - low):
        return 0
    length = min(basis.lengths[0] for basis in predictor.bases)
    return math.ceil(CELLS_PER_LENGTH * (high - low) / length)


def _build_table(expansion: Expansion, box: Tensor, cell_count: int, order: Order) -> Tensor:
    lower, upper = box
    cells = torch.arange(cell_count, device=box.device).unsqueeze(-1)
    nodes = lower + (upper - lower) / cell_count * (cells + _UNIT_NODES.to(box.device))
    values = expansion(nodes.reshape(1, -1, 1), order).reshape(-1, DEGREE + 1).T
    # Without the first node's value, a large constant does not cancel in the other coefficients.
    first = values[:1].detach()
    table = _TO_COEFFICIENTS.to(box.device) @ (values - first)
    table = torch.addcmul(table, _IS_CONSTANT.to(box.device), first)
    return table.view(DEGREE + 1, -1, cell_count).transpose(0, 1).contiguous()


class Interpolant:
    """An `Expansion` of B scalar functions whose cost per point does not depend on the rank.

    Args:
        build_table: From a derivative's order to its coefficients `(B, DEGREE + 1, cell_count)`.
            Each derivative has a table of its own, which is built on first use.
        box: `(2, 1)`, the interval that the cells divide.
    """

    def __init__(self, build_table: Callable[[Order], Tensor], box: Tensor) -> None:
        self.build_table, self.box = build_table, box
        self.tables: dict[Order, Tensor] = {}

    def get_table(self, order: Order) -> Tensor:
        if order not in self.tables:
            self.tables[order] = self.build_table(order)
        return self.tables[order]

    def combine(self, weights: Tensor) -> "Interpolant":
        """The linear combinations `(C, B)` of these functions."""

        def build_table(order: Order) -> Tensor:
            table = self.get_table(order)
            return (weights @ table.flatten(1)).unflatten(1, table.shape[1:])

        return Interpolant(build_table, self.box)

    def __call__(self, x: Tensor, order: Order) -> Tensor:
        table, (lower, upper) = self.get_table(order), self.box
        function_count, _, cell_count = table.shape
        rate = cell_count / (upper - lower)

        def evaluate_chunk(x: Tensor) -> Tensor:
            position = (x.squeeze(-1) - lower) * rate
            # A NaN position takes cell 0, and stays NaN in the offset.
            cell = position.detach().nan_to_num(0.0).clamp(0, cell_count - 1).floor()
            offset = position - (cell + 0.5)
            index = cell.long().unsqueeze(1).expand(function_count, DEGREE + 1, -1)
            value, *coefficients = table.gather(2, index).unbind(1)
            for coefficient in coefficients:
                value = torch.addcmul(coefficient, value, offset)
            return value

        chunks = apply_in_chunks(evaluate_chunk, (DEGREE + 1) * max(function_count, 1), x)
        return (chunks[0] if len(chunks) == 1 else torch.cat(chunks, 1)).unsqueeze(-1)
