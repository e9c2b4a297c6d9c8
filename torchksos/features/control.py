"""A linear system's exact responses to orthonormal, piecewise cubic controls."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from torchksos.domains.box import Box
from torchksos.errors import TooLargeError
from torchksos.features.basis import Basis, build_basis, compute_flow_bound
from torchksos.features.centres import MAX_RANK, Sites
from torchksos.kernels.base import Order
from torchksos.kernels.control import LinearSystem

#: The most that an unstable mode may grow over the horizon.
MAX_GROWTH = 1e3
_DEGREE = 3


@lru_cache(8)
def _splines(pieces: int) -> np.ndarray:
    """Orthonormal continuous cubics on unit intervals: `(pieces, 4, r)`, their jets at knots."""
    steps = np.arange(_DEGREE + 1)
    monomials = np.linalg.inv(np.vander(steps / _DEGREE, increasing=True))
    values = np.eye(_DEGREE * pieces + 1)[_DEGREE * np.arange(pieces)[:, None] + steps]
    local = monomials @ values
    mass = np.tensordot(local, 1 / (steps[:, None] + steps + 1) @ local, ((0, 1), (0, 1)))
    factorials = np.array([math.factorial(step) for step in steps])
    return factorials[:, None] * local @ np.linalg.inv(np.linalg.cholesky(mass)).T


class Responses(Basis):
    """On each piece, the state and the control's derivatives solve `s' = equation s`.

    Time is measured in pieces there, and `states` holds s at each knot, `(pieces + 1, k, r)`.
    After the last knot the control is zero.
    """

    name = "Controllability"
    smoothness = 1
    bounded_order = math.inf
    knots: Tensor
    equation: Tensor
    states: Tensor

    def __init__(self, system: LinearSystem, knots: Tensor) -> None:
        super().__init__()
        A, B, pieces = system.A, system.B, len(knots) - 1
        self.channels, controls = B.shape
        self.plan, self.step = knots, (knots[-1] - knots[0]).item() / pieces
        self.lengths = (3 * self.step,)
        count, strength = len(A), B.detach().norm()

        shift = B.new_ones(controls * _DEGREE).diag(controls)
        drive = torch.nn.functional.pad(B / strength, (0, len(shift) - controls))
        equation = torch.cat(
            [torch.cat([self.step * A, drive], 1), torch.nn.functional.pad(shift, (count, 0))]
        )
        jets = torch.kron(B.new_tensor(_splines(pieces)), torch.eye(controls).to(B))
        free = count if system.initial_scale else 0
        jets = torch.nn.functional.pad(jets * strength * self.step**0.5, (0, free, 0, 0, 0, 1))
        state = B.new_zeros(count, jets.shape[-1])
        if free:
            state[:, -free:] = system.initial_scale * torch.eye(count).to(B)
        advance, states = torch.linalg.matrix_exp(equation)[:count], []
        for jet in jets:
            states.append(torch.cat([state, jet]))
            state = advance @ states[-1]

        self.register_buffer("knots", knots)
        self.register_buffer("equation", equation)
        self.register_buffer("states", torch.stack(states))
        self.register_buffer("transform", torch.eye(jets.shape[-1]).to(B)[None])
        self.variance = self.peak().item()

    def peak(self) -> Tensor:
        return self.states[:, : self.channels].square().sum(-1).max()

    def _readout(self, order: int, channel: int) -> Tensor:
        return torch.linalg.matrix_power(self.equation, order)[channel] / self.step**order

    def sections(self, x: Tensor, order: Order, channel: int) -> Tensor:
        last = len(self.knots) - 1
        time = (x[..., 0] - self.knots[0]) / self.step
        # The last piece reaches a little past its end, for times that were rounded.
        piece = torch.where(time > last + 1e-4, last, time.detach().clamp(0, last - 1).long())
        flow = torch.linalg.matrix_exp((time.clamp_min(0) - piece)[..., None, None] * self.equation)
        readout = self._readout(order[0], channel) @ flow
        return (readout.unsqueeze(-2) @ self.states[piece]).squeeze(-2)

    def kinks(self, axis: int = 0) -> Tensor:
        return self.knots[None]

    def bound(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        middle = torch.linalg.matrix_exp(self.equation / 2) @ self.states[:-1]
        readout, half = self._readout(order[0], channel), lower.new_tensor(0.5)
        per_piece = compute_flow_bound(readout, self.equation, middle.norm(dim=-1), half)
        touched = (lower <= self.knots[1:]) & (upper >= self.knots[:-1])
        return (per_piece * touched).amax(-1)

    def modulus(self, order: Order, channel: int, lower: Tensor, upper: Tensor) -> Tensor:
        return self.bound((order[0] + 1,), channel, lower, upper) * (upper - lower)[..., 0] / 2


@torch.no_grad()
def _knots(system: LinearSystem, sites: Sites) -> Tensor:
    """Equal pieces up to the last time that counts, each short beside the system's own times."""
    end = sites.domain.high[0]
    if sites.rows is not None:
        times = sites.rows[..., 0]
        end = max(
            end, (times if sites.counted is None else times.where(sites.counted, end)).max().item()
        )
    horizon, A = end - system.start, system.A.cpu()
    if torch.linalg.eigvals(A).real.max() * horizon > math.log(MAX_GROWTH):
        raise TooLargeError(
            f"An unstable mode of A grows over {MAX_GROWTH:g}-fold from {system.start} to {end}, "
            "which rounding would spoil. Shorten the horizon, or stabilise A by feedback."
        )
    speed = torch.linalg.eigvals(A.abs()).abs().max().item()
    pieces = system.pieces * max(1, math.ceil(speed * horizon / system.pieces))
    if _DEGREE * pieces * system.B.shape[1] > 2 * MAX_RANK:
        raise TooLargeError(
            f"{system.B.shape[1]} control(s) on {pieces} pieces from {system.start} to {end} need "
            f"over {2 * MAX_RANK} features. Shorten the horizon, set start=, or use fewer pieces."
        )
    return Box(system.start, end).points(pieces + 1)[:, 0]


@build_basis.register
def _(system: LinearSystem, sites: Sites, plan: Tensor | None) -> Basis:
    return Responses(system, (_knots(system, sites) if plan is None else plan).to(sites.device))
