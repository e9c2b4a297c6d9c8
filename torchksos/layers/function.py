"""A learnable function whose shape holds whatever its parameters are."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from torchksos.constraints.base import Constraint, Signature
from torchksos.constraints.conditions import AffineConstraint
from torchksos.constraints.shapes import Decreasing, Increasing
from torchksos.domains.box import Box
from torchksos.fits.curves import Curves
from torchksos.fits.fit import Fit
from torchksos.kernels.additive import Additive
from torchksos.kernels.base import BaseKernel
from torchksos.kernels.radial import Gaussian
from torchksos.layers.channels import ChannelMap, Channels
from torchksos.layers.projection import Projected, Projection, State
from torchksos.layers.regression import ShapeConstrainedRegression
from torchksos.planning.base import Method
from torchksos.planning.soc import SOC
from torchksos.solvers import Solver
from torchksos.tensors import as_float64, eager, validate_no_function_transform

# By the number of inputs. With more, each input adds a function of its own.
DEFAULT_KNOT_COUNTS = {1: 32, 2: 12**2, 3: 6**3}
MAX_KNOTS = 4096
# The least that a layer allows, so that the fit follows its targets up to the edges.
RIDGE = 1e-7
# Training makes up for what the margins cost, so a coarse covering serves.
COVERING_TOLERANCE = 0.1


class ShapeConstrainedFunction(ChannelMap):
    """Learnable functions of a given shape: a calibrator, a link or an activation.

    Each channel is the constrained fit to targets at fixed knots, so the shape holds after every
    optimiser step. The targets are `start + unit · theta`, with theta averaged over neighbouring
    knots. With one input it maps `(..., C)` to `(..., C)`, and one channel serves a tensor of any
    shape. With d inputs it maps `(..., d)` to `(..., C)`.

    Where a constraint binds, the true gradient of theta is zero, and a flat part would stay flat.
    So theta gets a surrogate: the gradient g that it would get without constraints, plus a
    multiple of the part of the targets that the constraints reject. That is the true gradient
    while nothing binds, it vanishes only at a stationary point of the constrained problem, and it
    adds up over batches and processes. All other gradients are the true ones.

    The programs are solved once per value of the parameters, however often the layer is called.

    Args:
        constraints: Shapes such as `Increasing()`. A tensor as a bound has one entry per channel.
        domain: The box where they hold; its ends give the number of inputs.
        channels: C, the number of independent functions.
        channel_axis: The axis of x and of the result that holds the channels or the inputs.
        knots: Their number. By default 32, 12² or 6³ for up to three inputs, then 64 per input.
        initial: From knots `(K, d)` to targets `(K,)` or `(C, K)`, which are moved to the nearest
            function of the shape. By default the identity, or the mean of several inputs.
        kernel: By default a fixed Gaussian that suits the knots, additive above three inputs.
        surrogate: False gives theta its true gradient.
        method: As for `ShapeConstrainedRegression`, like `solver` and `outside`.

    Example:
        >>> import torchksos as ks
        >>> link = ks.ShapeConstrainedFunction([ks.Increasing()], domain=ks.Box(-3, 3), channels=4)
        >>> model = torch.nn.Sequential(torch.nn.Linear(2, 4), link)
        >>> model(torch.randn(10, 2)).shape
        torch.Size([10, 4])
        >>> link.fit().certify().holds
        True
    """

    start: Tensor
    unit: Tensor
    _projection: Projection | None = None

    def __init__(
        self,
        constraints: Iterable[Constraint] | Constraint = (),
        domain: Box | None = None,
        channels: int = 1,
        *,
        channel_axis: int = -1,
        knots: int | None = None,
        initial: Callable[[Tensor], Any] | None = None,
        kernel: BaseKernel | None = None,
        surrogate: bool = True,
        method: Method | None = None,
        solver: Solver | str = "auto",
        outside: str = "auto",
    ) -> None:
        super().__init__()
        if not isinstance(domain, Box) or not (domain.upper - domain.lower).isfinite().all():
            raise ValueError(f"domain must be a finite Box(lower, upper), not {domain!r}.")
        if knots is None:
            knots = DEFAULT_KNOT_COUNTS.get(domain.inputs, min(64 * domain.inputs, MAX_KNOTS))
        if knots != int(knots) or not 2 * domain.inputs <= knots <= MAX_KNOTS:
            raise ValueError(f"knots must be from {2 * domain.inputs} to {MAX_KNOTS}, not {knots}.")
        self.channels, self.surrogate = validate_count("channels", channels), surrogate
        self.channel_axis = operator.index(channel_axis)
        # Not buffers, which `.float()` would round.
        self.knots, spacing = domain.points(int(knots)), _compute_spacing(domain, int(knots))
        # Without this average, Adam's noise at knots that see no data swings the edges' slopes.
        scaled = (self.knots - domain.lower) / (spacing * (2 if domain.inputs == 1 else 1))
        self.blur = (-0.5 * torch.cdist(scaled, scaled).square()).softmax(0)
        self.regression = ShapeConstrainedRegression(
            constraints,
            kernel=_build_default_kernel(spacing) if kernel is None else kernel,
            domain=domain.expand(domain.inputs),
            ridge=RIDGE,
            method=SOC(tolerance=COVERING_TOLERANCE) if method is None else method,
            solver=solver,
            outside=outside,
            learn=False,
            adaptive=False,
        )
        self.theta = nn.Parameter(torch.zeros(self.channels, len(self.knots)))

        targets = self.knots.mean(-1) if initial is None else initial(self.knots)
        targets = as_float64(targets, name="initial").detach()
        start = self._project(targets)
        # One unit is the targets' own size, or as much of it as the constraints leave room for.
        size = (targets.amax(-1, keepdim=True) - targets.amin(-1, keepdim=True)) / 2
        size = size.where(size > 0, 1.0)
        room = (self._project(start + size) - self._project(start - size)).abs().mean(-1, True)
        self.register_buffer("start", start.expand_as(self.theta).clone())
        self.register_buffer("unit", (room / 2).maximum(1e-9 * size).expand(channels, 1).clone())

    @torch.no_grad()
    def _project(self, targets: Tensor) -> Tensor:
        """The values at the knots of the function of the shape that is nearest to the targets."""
        values = self.regression(self.knots, targets)(self.knots)
        if values.shape[:-1] not in ((), (1,), (self.channels,)):
            raise ValueError(
                f"The bounds and initial= describe functions of the shape "
                f"{tuple(values.shape[:-1])}, but channels={self.channels}."
            )
        return values

    forward = eager(ChannelMap.forward)
    derivative = eager(ChannelMap.derivative)
    inverse = eager(ChannelMap.inverse)

    @eager
    def fit(self) -> Fit:
        """The functions as they are now, one problem per channel, to certify or plot."""
        return self._project_targets()[0].build_fit()

    def get_curves(self) -> Curves:
        projected, probe = self._project_targets()
        if probe is None and not projected.z.requires_grad:
            return projected.curves
        return projected.build_curves(probe)

    def _project_targets(self) -> tuple[Projected, Tensor | None]:
        """The fits, and the probe of the surrogate gradient if they have one."""
        validate_no_function_transform()
        regression, theta, unit = self.regression, self.theta.double(), self.unit.double()
        state, projection = State.read(regression), self._projection
        if projection is None or not projection.matches(regression, state, theta.device):
            projection = self._projection = Projection(
                regression, state, self.knots.to(theta.device)
            )
        targets = torch.addcmul(self.start.double(), unit, theta @ self.blur.to(theta.device))
        projected = projection.project(targets, unit, state, exact=not self.surrogate)
        if self.surrogate and targets.requires_grad:
            return projected.attach_surrogate(targets, unit)
        return projected, None

    @property
    def sign(self) -> int:  # type: ignore[override]
        return self.list_monotone_signs()[0] if self.knots.shape[1] == 1 else 0

    def list_monotone_signs(self) -> list[int]:
        """Per input: 1 if the functions increase in it everywhere, -1 if they decrease, else 0."""
        signs = [0] * self.knots.shape[1]
        for constraint in self.regression.constraints:
            if isinstance(constraint, Increasing | Decreasing) and constraint.region is None:
                axis = constraint.validate_index(constraint.input, len(signs), "input")
                signs[axis] = 1 if isinstance(constraint, Increasing) else -1
        return signs

    def list_conditions(self) -> list[AffineConstraint]:
        """The constraints in affine form."""
        signature = Signature(self.knots.shape[1], 1, False, self.theta.device)
        constraints = self.regression.constraints
        return [c for constraint in constraints for c in constraint.conditions(signature)]

    def to_module(self) -> Channels:
        """The same map without parameters or a solver, to save or export."""
        with torch.no_grad():
            return Channels(self.fit().to_module(), self.channel_axis, self.sign)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_projection": None}

    def extra_repr(self) -> str:
        return f"channels={self.channels}, knots={len(self.knots)}, surrogate={self.surrogate}"


def validate_count(name: str, value: int) -> int:
    if value != int(value) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value}.")
    return int(value)


def _compute_spacing(domain: Box, knot_count: int) -> Tensor:
    """The distance between knots along each input; nominal where they form no grid."""
    per_input = knot_count ** (1 / domain.inputs) if domain.inputs in DEFAULT_KNOT_COUNTS else 16
    return as_float64(domain.widths) / (per_input - 1)


def _build_default_kernel(spacing: Tensor) -> BaseKernel:
    input_count = len(spacing)
    kernel = Gaussian(spacing * (3.5 if input_count == 1 else 2.5), learn=False)
    if input_count in DEFAULT_KNOT_COUNTS:
        return kernel
    return Additive(input_count, kernel, learn=False)
