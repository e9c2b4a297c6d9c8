"""Moving a quadratic program's answer from its Bernstein rows onto its contact points.

Rows stand for a piecewise polynomial g ≥ 0, which touches zero at points that slide with the data.
Held by one or two fixed rows instead, the answer has a sawtooth as its derivative. Newton's method
on `v = Σ λ a(u)`, `g(u) = 0` and `g'(u) = 0` gives the answer for the polynomials themselves, which
is smooth, and subdivision proves that they are non-negative.
"""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch

from torchksos.arrays import (
    Array,
    convert_like,
    get_namespace,
    make_identity,
    multiply_vectors,
    to_array,
    to_numpy,
)
from torchksos.programs.conic import ConicProgram, Polynomials
from torchksos.solvers.base import Solution, StatusCode, substitute
from torchksos.solvers.least_distance import PRIMAL_TOLERANCE, LeastDistance

#: Active rows at most this many rows apart belong to one contact.
MAX_CONTACT_GAP = 2
#: With more active rows, as in a wide table, Newton's steps are slow and rarely converge.
MAX_ACTIVE_ROWS = 100
MAX_NEWTON_STEPS = 14
#: How many missed contacts are added in turn, each with this share of the largest multiplier.
MAX_ADDED_CONTACTS, NEW_CONTACT_SHARE = 8, 1e-3
#: The longest step of a contact, and the step after which it has converged, in cells.
MAX_STEP_LENGTH, STEP_TOLERANCE = 0.3, 1e-5
#: An interior-point multiplier counts as active if it exceeds its slack and this share of the sum.
MIN_DUAL_SHARE = 1e-9
#: A polynomial whose derivatives are below this is a constant, as on the cells that pad a batch.
MIN_VARIATION = 1e-11
GRAM_REGULARISATION = 1e-15
#: The proof cuts each undecided cell into this many, at most this often.
SUBDIVISION_COUNT, MAX_SUBDIVISION_DEPTH = 32, 4


@dataclass(frozen=True)
class _Layout:
    """The rows as polynomials of one coordinate u, in which cell c is `[c, c + 1]`.

    A row outside the polynomials is a constant on a cell of its own, where its contact is fixed.

    Attributes:
        cells: `(C, p + 1)`, the rows that are each cell's Bernstein coefficients.
        position: `(m,)`, each row's control point.
        limits: `(m, 2)`, the range of u of each row's polynomial.
        window: `(m,)`, the first of the preceding rows that can share a contact with each row.
        derivatives: `(p + 1, 3 (p + 1))`, from powers of u to the basis and two derivatives.
        subdivision: From a cell's coefficients to those of its sub-cells.
    """

    cells: Array
    position: Array
    limits: Array
    window: Array
    exponents: Array
    derivatives: Array
    subdivision: Array


@cache
def _compute_basis_matrices(degree: int) -> tuple[np.ndarray, np.ndarray]:
    steps = range(degree + 1)
    monomials = np.array(
        [[math.comb(degree, k) * math.comb(k, i) * (-1.0) ** (k - i) for i in steps] for k in steps]
    )
    differentiate = np.diag(np.arange(1.0, degree + 1), 1)
    slopes = differentiate @ monomials
    # De Casteljau's algorithm is a convex combination, so it adds no rounding to speak of.
    left = np.array([[math.comb(i, k) / 2**i for k in steps] for i in steps])
    pieces = [np.eye(degree + 1)]
    while len(pieces) < SUBDIVISION_COUNT:
        pieces = [half @ piece for piece in pieces for half in (left, left[::-1, ::-1])]
    return np.hstack([monomials, slopes, differentiate @ slopes]), np.vstack(pieces).T.copy()


@lru_cache(maxsize=64)
def _get_layout(polynomials: Polynomials, row_count: int, device: torch.device | None) -> _Layout:
    """The layout in NumPy if `device` is None."""
    degree, rows = polynomials.degree, np.arange(row_count)
    position, limits, window = np.full(row_count, np.nan), np.zeros((row_count, 2)), rows.copy()
    cells: list[np.ndarray] = []
    for first, count in polynomials.spans:
        span = slice(first, first + count * degree + 1)
        position[span] = len(cells) + np.arange(count * degree + 1) / degree
        limits[span] = len(cells), len(cells) + count - 1e-11
        window[span] = np.maximum(rows[span] - MAX_CONTACT_GAP, first)
        cells.extend(first + degree * np.arange(count)[:, None] + np.arange(degree + 1))
    plain = np.flatnonzero(np.isnan(position))
    position[plain] = len(cells) + np.arange(len(plain))
    limits[plain] = position[plain, None]
    table = np.vstack([cells, np.repeat(plain[:, None], degree + 1, 1)])
    arrays = (
        table,
        position,
        limits,
        window,
        np.arange(degree + 1.0),
        *_compute_basis_matrices(degree),
    )
    return _Layout(*(a if device is None else torch.from_numpy(a).to(device) for a in arrays))


def polish_contacts(
    program: ConicProgram, solution: Solution, whitened: LeastDistance | None
) -> Solution:
    """The solution with each problem polished for which that converges and is proved."""
    if whitened is None or program.polynomials is None:
        return solution
    xp, whitening = get_namespace(whitened.offset), whitened.whitening
    device = None if xp is np else program.linear.device
    layout = _get_layout(program.polynomials, whitened.offset.shape[1], device)
    change, y = to_array(solution.z, xp) - whitening.origin, to_array(solution.duals[0], xp)[:, 0]
    slack = multiply_vectors(whitened.matrix, change) + whitened.offset
    y = xp.where((y > slack) & (y > MIN_DUAL_SHARE * y.sum(-1)[:, None]), y, 0)
    active_counts = to_numpy((y > 0).sum(-1))
    remaining = solution.solved & (active_counts > 0) & (active_counts <= MAX_ACTIVE_ROWS)
    if not remaining.any():
        return solution
    if not remaining.all():
        mask = convert_like(remaining, y)
        whitened, y, slack = whitened.select(mask), y[mask], slack[mask]
    contacts = _merge_active_rows(layout, y)
    for _ in range(MAX_ADDED_CONTACTS + 1):
        with np.errstate(all="ignore"):
            contacts, slack, converged, answer = _run_newton(whitened, layout, contacts, slack)
            proved = _prove_non_negative(layout, slack, converged)
        if (accepted := to_numpy(proved)).any():
            own = whitened if accepted.all() else whitened.select(proved)
            v, y, *adjoint = answer if accepted.all() else (array[proved] for array in answer)
            codes, mask = np.full(len(v), StatusCode.POLISHED), remaining.copy()
            mask[remaining] = accepted
            polished = own.make_solution(v, y, codes, solution.status, (adjoint[0], adjoint[1]))
            solution = substitute(solution, mask, polished)
        # The rows' answer can miss a contact of the polynomials, or merge two close ones.
        violated = converged & ~proved
        remaining[remaining] = to_numpy(violated)
        if not remaining.any():
            break
        whitened, slack = whitened.select(violated), slack[violated]
        contacts = _add_contact(layout, _Contacts(*(array[violated] for array in contacts)), slack)
    return solution


class _Contacts(NamedTuple):
    """Multipliers, positions and limits of u, each `(B, K)`. An unused slot has no dual."""

    dual: Array
    position: Array
    lower: Array
    upper: Array


def _add_contact(layout: _Layout, contacts: _Contacts, slack: Array) -> _Contacts:
    """With one more contact, at the lowest value of the polynomials."""
    xp, size = get_namespace(slack), layout.cells.shape[1]
    values = slack[:, layout.cells] @ layout.subdivision[:, ::size]
    lowest = values.reshape(len(slack), -1).argmin(-1)[:, None]
    limits = layout.limits[layout.cells[lowest // SUBDIVISION_COUNT, 0]]
    lower, upper = limits[..., 0], limits[..., 1]
    position = xp.clip(xp.asarray(lowest, dtype=slack.dtype) / SUBDIVISION_COUNT, lower, upper)
    added = (NEW_CONTACT_SHARE * xp.amax(contacts.dual, -1)[:, None], position, lower, upper)
    return _Contacts(*(xp.concatenate(pair, -1) for pair in zip(contacts, added)))


def _merge_active_rows(layout: _Layout, y: Array) -> _Contacts:
    xp, active = get_namespace(y), y > 0
    before = xp.cumsum(active, -1) - 1 * active
    labels = xp.cumsum(active & (before == before[:, layout.window]), -1)
    slots = xp.arange(1, int(labels.max()) + 1, device=y.device)
    shares = xp.where(labels[:, None] == slots[:, None], y[:, None], 0)
    dual = shares.sum(-1)
    limits = layout.limits[shares.argmax(-1)]
    position = shares @ layout.position / xp.where(dual > 0, dual, 1)
    lower, upper = limits[..., 0], limits[..., 1]
    return _Contacts(dual, xp.clip(position, lower, upper), lower, upper)


def _run_newton(
    program: LeastDistance, layout: _Layout, contacts: _Contacts, slack: Array
) -> tuple[_Contacts, Array, Array, list[Array]]:
    """The contacts, the rows' slack, whether each problem converged, and its answer.

    That is v, the rows' multipliers, and the adjoint's combinations of rows with their compliance.
    """
    xp, basis = get_namespace(slack), program.whitening.basis
    (dual, position, lower, upper), (count, slots) = contacts, contacts.dual.shape
    problems = xp.arange(count, device=slack.device)[:, None, None]
    owners = problems if len(program.matrix) > 1 else 0
    identity = make_identity(2 * slots, slack)
    for _ in range(MAX_NEWTON_STEPS):
        cell = xp.asarray(position, dtype=xp.int64)
        rows = layout.cells[cell]
        weights = (position - cell)[..., None] ** layout.exponents @ layout.derivatives
        weights = weights.reshape(count, slots, 3, -1)
        jets = (weights @ slack[problems, rows][..., None])[..., 0]
        slope, curvature = jets[..., 1], jets[..., 2]
        held = dual > 0
        sliding = held & ((position > lower) | (slope < 0)) & ((position < upper) | (slope > 0))
        sliding = sliding & (lower < upper) & (abs(slope) + abs(curvature) > MIN_VARIATION)
        used = xp.stack([held, sliding], -1)
        weights = weights[:, :, :2] * used[..., None]
        compliance = xp.where(sliding, abs(curvature) / dual, 1)
        compliance = xp.stack([1.0 * ~held, compliance], -1).reshape(count, -1)
        jacobian = (weights @ program.matrix[owners, rows]).reshape(count, 2 * slots, -1) @ basis
        offsets = (weights @ program.offset[problems, rows][..., None]).reshape(count, -1, 1)
        gram = jacobian @ jacobian.mT
        gram = gram + identity * (GRAM_REGULARISATION * gram + compliance[..., None] + 1e-100)
        forces = xp.linalg.solve(gram, -offsets)
        v = (jacobian.mT @ forces)[..., 0]
        slack = program.compute_slack(v)
        pairs = forces.reshape(count, slots, 2)
        step = xp.where(sliding, pairs[..., 1] / dual, 0)
        unsettled = ((abs(step) > STEP_TOLERANCE) | (held & (pairs[..., 0] <= 0))).any(-1)
        if not unsettled.any():
            break
        step = xp.clip(xp.nan_to_num(step), -MAX_STEP_LENGTH, MAX_STEP_LENGTH)
        dual, position = pairs[..., 0], xp.clip(position + step, lower, upper)
    # Each contact's two combinations of rows, as dense matrices. A constant repeats its row.
    all_rows = xp.arange(slack.shape[1], device=slack.device)
    combinations = weights @ xp.asarray(rows[..., None] == all_rows, dtype=slack.dtype)
    combinations = combinations.reshape(count, 2 * slots, -1)
    answer = [v, (forces.mT @ combinations)[:, 0], combinations, compliance]
    return _Contacts(dual, position, lower, upper), slack, ~unsettled, answer


def _prove_non_negative(layout: _Layout, slack: Array, selected: Array) -> Array:
    """`(B,)`: whether all polynomials with these Bernstein coefficients are above the tolerance."""
    xp, size = get_namespace(slack), layout.cells.shape[1]
    proved = selected & xp.isfinite(slack).all(-1)
    coefficients = slack[:, layout.cells].reshape(-1, size) + PRIMAL_TOLERANCE
    owners = xp.arange(len(coefficients), device=slack.device) // len(layout.cells)
    copies = xp.zeros(SUBDIVISION_COUNT, dtype=owners.dtype, device=slack.device)
    for depth in range(MAX_SUBDIVISION_DEPTH + 1):
        # The end coefficients are values, so a negative one is a violation.
        proved[owners[(coefficients[:, 0] < 0) | (coefficients[:, -1] < 0)]] = False
        undecided = (xp.amin(coefficients, -1) < 0) & proved[owners]
        coefficients, owners = coefficients[undecided], owners[undecided]
        if not len(owners) or depth == MAX_SUBDIVISION_DEPTH:
            break
        coefficients = (coefficients @ layout.subdivision).reshape(-1, size)
        owners = (owners[:, None] + copies).reshape(-1)
    proved[owners] = False
    return proved
