"""The trials of `tune`: a coarse scan, then descents from its best points."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchksos.errors import Error
from torchksos.kernels.base import Kernel
from torchksos.layers.regression import ShapeConstrainedRegression
from torchksos.objectives.likelihoods import Likelihood
from torchksos.objectives.losses import Loss
from torchksos.parameters import Positive
from torchksos.tuning.descent import descend
from torchksos.tuning.held_out import HeldOut

# The loss changes more slowly with the log of the ridge, whose unit of length is this much longer.
_RIDGE_UNIT = 3.0
# The scan's bandwidths, as logs of multiples of the default.
_BANDWIDTHS = (0.0, 0.8, 1.8)
# Finer bandwidths are costly, so fits without constraints screen them, up to this many features.
_SCREENED_BANDWIDTHS = (0.0, -0.8, -1.3, -1.8, -2.3)
_SCREENED_FEATURES = 160
# Steps of (bandwidth, ridge) away from the scan's best point.
_RIDGES = ((0.0, -1.0), (0.0, 0.7))
# With few samples the loss has local minima and trials are cheap: restart at these offsets.
_RESTART_OFFSETS = ((-0.4, 0.0), (0.4, 0.0), (-0.8, 0.0), (-0.4, -1.0), (0.4, -1.0), (-0.8, -2.0))
_MAX_RESTART_SAMPLES = 300
# Only a program with at most this many variables tries a finer bandwidth without screening.
_MAX_VARIABLES = 72
# With more parameters than this, a normal prior draws those of one kind towards their mean.
_MAX_FREE_PARAMETERS = 3
_PRIOR_WIDTH = 1.0


@dataclass(frozen=True)
class Trial:
    """A point, its held-out loss, the value that is minimised, and the size of its program."""

    point: np.ndarray
    loss: float
    value: float
    variables: int = 0


class Search:
    """The layer's parameters as one unit-free vector, and the trials of such vectors so far."""

    def __init__(
        self, layer: ShapeConstrainedRegression, held_out: HeldOut, progress_bar: Any
    ) -> None:
        self.layer, self.held_out, self.progress_bar = layer, held_out, progress_bar
        # Test samples at the training inputs say nothing about the fit between those inputs.
        fixed = {id(p) for p in layer.kernel.parameters() if held_out.is_replicated}
        self.parameters = [p for p in layer.parameters() if p.requires_grad and id(p) not in fixed]
        kinds = {id(m.theta): f"other {m.name}" for m in layer.modules() if isinstance(m, Positive)}
        kernels = (module for module in layer.kernel.modules() if isinstance(module, Kernel))
        kinds |= {id(kernel.bandwidth.theta): "bandwidth" for kernel in kernels}
        kinds[id(layer.ridge.theta)] = "ridge"
        self.sizes = [p.numel() for p in self.parameters]
        named = [kinds.get(id(p), "") for p in self.parameters]
        self.kinds = np.repeat(np.array(named, dtype=str), self.sizes)
        # A parameter in the user's units moves in quarters of its size.
        units = [
            1.0 if id(p) in kinds else p.abs().max().item() / 4 or 1.0 for p in self.parameters
        ]
        self.units = np.where(self.kinds == "ridge", _RIDGE_UNIT, np.repeat(units, self.sizes))
        self.axes = np.stack([self.kinds == "bandwidth", self.kinds == "ridge"]).astype(float)
        self.start = _flatten_tensors(self.parameters) / self.units
        self.trials: list[Trial] = []
        self.error: Error | None = None

    @property
    def best(self) -> Trial:
        unscored = Trial(self.start, math.inf, math.inf)
        return min([unscored, *self.trials], key=lambda trial: trial.value)

    def run(self, steps: int, scan: bool) -> None:
        self.evaluate_point(self.start)
        if scan:
            self.scan()
        if self.best.value == math.inf:
            raise self.error or ValueError("The held-out loss overflows: rescale y.")
        if not steps or not len(self.start):
            return
        candidates = list(self.trials)
        visited = self.descend(self.best.point, steps)
        budget = len(candidates) + steps
        is_small = (
            len(self.start) <= _MAX_FREE_PARAMETERS
            and self.held_out.test_count <= _MAX_RESTART_SAMPLES
        )
        for _ in range(3 if scan and is_small and self.best.variables <= _MAX_VARIABLES else 0):
            best = self.best
            # A step to a finer bandwidth multiplies the variables by about its own factor.
            offsets = [
                offset
                for offset in _RESTART_OFFSETS
                if best.variables * math.exp(-offset[0]) <= 1.5 * _MAX_VARIABLES
            ]
            candidates += [
                self.evaluate_point(best.point + offset @ self.axes) for offset in offsets
            ]
            # Trials of one value lie on one plateau, such as that of the least ridge.
            distinct = {round(trial.value, 9): trial for trial in reversed(candidates)}
            for value, trial in sorted(distinct.items())[:4]:
                # Local minima differ by about the share of a few samples in the loss.
                is_candidate = value < self.best.value + 12 / self.held_out.test_count
                remaining = budget + steps // 2 - len(self.trials)
                if is_candidate and remaining > 1 and not _is_near(trial.point, visited, 0.3):
                    visited += self.descend(trial.point, min(remaining, steps))
            if self.best.value > best.value - 0.005 or len(self.trials) > budget:
                break

    def descend(self, point: np.ndarray, steps: int) -> list[np.ndarray]:
        """The points of a descent from this one."""
        before = len(self.trials)
        descend(self.compute_objective, point, point + np.array([[-10.0], [10.0]]), 2e-4, steps)
        return [trial.point for trial in self.trials[before:]]

    def scan(self) -> None:
        """Move all bandwidths together, then the ridge: from their defaults, whatever the start."""
        shift, finest = self.compute_bandwidth_offsets()
        origin = self.start + shift * self.axes[0]
        origin = origin + self.compute_ridge_offset(origin) * self.axes[1]
        coarse, fine = (
            [origin + max(log, finest) * self.axes[0] for log in logs]
            for logs in (_BANDWIDTHS, _SCREENED_BANDWIDTHS)
        )
        default, *_ = [self.evaluate_point(point) for point in coarse]
        if self.axes[0].any():
            for point in fine[1:2] * (
                default.variables <= _MAX_VARIABLES / 2
            ) + self.screen_bandwidths(fine):
                self.evaluate_point(point)
        for point in self.best.point + _RIDGES @ self.axes:
            self.evaluate_point(point)

    def build_unconstrained_layer(self, loss: Loss | None = None) -> ShapeConstrainedRegression:
        """A layer that shares the kernel, and chooses its own ridge."""
        layer = self.layer
        free = ShapeConstrainedRegression(
            outputs=layer.outputs,
            kernel=layer.kernel,
            loss=loss,
            intercept=layer.intercept,
            solver="torch",
            warp=layer.warp,
        )
        free.bandwidth_factors = layer.bandwidth_factors
        return free

    @torch.no_grad()
    def compute_ridge_offset(self, point: np.ndarray) -> float:
        """The step from the ridge at this point to the one that the data would choose."""
        ridge = self.layer.ridge
        if ridge.reference is None or not self.axes[1].any():
            return -point @ self.axes[1]
        self.assign(point)
        try:
            chosen = self.held_out.fit(
                self.build_unconstrained_layer(self.layer.loss)
            ).ridge.double()
        except Error:
            return 0.0
        return (chosen / ridge()).log().mean().nan_to_num(0, 0, 0).item() / _RIDGE_UNIT

    @torch.no_grad()
    def screen_bandwidths(self, points: list[np.ndarray]) -> list[np.ndarray]:
        """The last point, if any, whose fit without constraints clearly beats all before it."""
        loss = self.layer.loss
        free, least = (
            self.build_unconstrained_layer(loss if isinstance(loss, Likelihood) else None),
            math.inf,
        )
        chosen: list[np.ndarray] = []
        for point in points:
            self.assign(point)
            try:
                fit = self.held_out.fit(free)
            except Error:
                break
            score = self.held_out.score(fit, free).item()
            chosen = [point] if score < 0.9 * least else chosen
            least = min(least, score)
            if fit.status.variables > _SCREENED_FEATURES:
                break
        return chosen

    @torch.no_grad()
    def compute_bandwidth_offsets(self) -> tuple[float, float]:
        """In logs: from the present bandwidths to the default, and from that to the finest."""
        domain, shifts, finest = self.held_out.domain, [], []
        parts = self.layer.kernel.components(domain, self.held_out.train.x.device)
        for part in (part for part in parts if isinstance(part.kernel, Kernel)):
            default, least = part.kernel.range_shares(len(part.inputs))
            widths = np.array(domain.select(part.inputs).widths)
            shifts += np.log(default * widths / _flatten_tensors([part.kernel.scale])).tolist()
            finest.append(math.log(least / default))
        return (float(np.mean(shifts)), min(finest)) if shifts else (0.0, -math.inf)

    @torch.no_grad()
    def assign(self, point: np.ndarray) -> None:
        pieces = torch.from_numpy(point * self.units).split(self.sizes)
        for parameter, piece in zip(self.parameters, pieces):
            parameter.copy_(piece.view_as(parameter))

    def evaluate_point(self, point: np.ndarray) -> Trial:
        """A trial without gradients, or an earlier one at about this point."""
        for trial in self.trials:
            if _is_near(point, [trial.point], 0.05):
                return trial
        self.compute_objective(point, needs_grad=False)
        return self.trials[-1]

    def compute_objective(
        self, point: np.ndarray, needs_grad: bool = True
    ) -> tuple[float, Callable[[], np.ndarray]]:
        """The log of the held-out loss, plus the prior as a likelihood would weigh it."""
        self.assign(point)
        with torch.set_grad_enabled(needs_grad):
            try:
                fit = self.held_out.fit(self.layer)
                loss, variables = self.held_out.score(fit, self.layer), fit.status.variables
            except Error as error:
                self.error = self.error or error.with_traceback(None)
                loss, variables = torch.tensor(math.inf), 0
        deviation = np.zeros_like(point)
        for kind in set(self.kinds) - {""} if len(point) > _MAX_FREE_PARAMETERS else ():
            kind_mask = self.kinds == kind
            deviation[kind_mask] = point[kind_mask] - point[kind_mask].mean()
        strength = self.layer.loss.power / (self.held_out.test_count * _PRIOR_WIDTH**2)
        size = loss.item() + 1e-300
        value = math.log(size) + strength * deviation @ deviation / 2
        self.trials.append(Trial(point, loss.item(), value, variables))
        self.progress_bar.set_postfix(loss=self.best.loss, refresh=False)
        self.progress_bar.update()

        def gradient() -> np.ndarray:
            gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            return _flatten_tensors(gradients) * self.units / size + strength * deviation

        return value, gradient


def _is_near(point: np.ndarray, others: list[np.ndarray], distance: float) -> bool:
    return any((np.abs(point - other) < distance).all() for other in others)


def _flatten_tensors(tensors: Sequence[Tensor]) -> np.ndarray:
    return np.array([entry for tensor in tensors for entry in tensor.reshape(-1).tolist()])
