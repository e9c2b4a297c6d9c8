"""The constrained fit to targets at fixed knots, solved once for each value of the targets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import pad

from torchksos.arrays import to_numpy
from torchksos.driver import Driver, Result
from torchksos.fits.curves import Curves, FeatureCurves
from torchksos.fits.fit import Fit
from torchksos.fits.fitted import FittedFunction
from torchksos.fits.interpolation import Interpolant
from torchksos.fits.outside import Extension, build_extension
from torchksos.fits.predictor import Predictor, build_predictor
from torchksos.fits.result import LiveSummary
from torchksos.fits.summary import Summary
from torchksos.layers.fixed_program import (
    SETTINGS,
    FixedProgram,
    build_fixed_program,
)
from torchksos.layers.regression import ShapeConstrainedRegression
from torchksos.layers.shared_graph import reuse_graph
from torchksos.layers.surrogate import attach_restoring_gradient
from torchksos.objectives.problem import Problem
from torchksos.solvers import AutoSolver, TorchSolver
from torchksos.tensors import map_tensors

#: A program's scales are the units of theta times a power of this, which follows the targets' size.
SCALE_STEP = 4.0
MAX_CACHED_PROGRAMS = 2

type _Entry = tuple[FixedProgram, Extension, FeatureCurves | None]


@dataclass(frozen=True)
class Projected:
    """The fits of C channels.

    Attributes:
        z: Their variables `(C, n)` in the user's units.
        smoother: `(K, n)`, from a change of the targets to that of the fit without inequalities.
        rejected: `(C, K)`, that fit less this one at the knots.
        features: Those of a fixed program of one input.
    """

    problem: Problem
    z: Tensor
    extension: Extension
    summary: Summary | Callable[[], Summary]
    smoother: Tensor
    rejected: Tensor
    features: FeatureCurves | None = None

    @cached_property
    def curves(self) -> Curves:
        return self.build_curves(None)

    def build_curves(self, probe: Tensor | None) -> Curves:
        if self.features is None:
            return Curves.from_predictor(self.build_predictor(), probe)
        centre = pad(self.problem.cost.centre, (self.z.shape[1] - 1, 0))
        return self.features.combine(self.z + centre, probe)

    def build_predictor(self) -> Predictor:
        return build_predictor(self.problem, self.z, self.extension, None)

    def build_fit(self) -> Fit:
        problem = self.problem
        function = FittedFunction(self.build_predictor(), problem.batch, False, self.z.dtype)
        return Fit(function, problem.conditions, problem.names, self.summary)

    def attach_surrogate(self, targets: Tensor, unit: Tensor) -> tuple["Projected", Tensor]:
        """The same fits, whose variables follow the targets as unconstrained ones; and a probe."""
        targets, probe = attach_restoring_gradient(targets, self.rejected / unit)
        return replace(
            self, z=torch.addmm(self.z, targets - targets.detach(), self.smoother)
        ), probe


@dataclass(frozen=True)
class State:
    """What a regression layer's results depend on: its named tensors and other attributes."""

    tensors: dict[str, Tensor]
    settings: list[object]

    @classmethod
    def read(cls, module: nn.Module) -> "State":
        tensors: dict[str, Tensor] = {}
        settings: list[object] = []
        for path, child in module.named_modules():
            prefix = f"{path}." if path else ""
            for name, tensor in (child._parameters | child._buffers).items():
                if tensor is not None:
                    tensors[prefix + name] = tensor
            settings.append(type(child))
            settings += [v for k, v in vars(child).items() if k[0] != "_" and k != "training"]
        return cls(tensors, settings)

    @property
    def has_python_functions(self) -> bool:
        """A function as a bound can read tensors that the state does not hold."""
        return any(callable(value) and not isinstance(value, type) for value in self.settings)


class Projection:
    """A cache for one state of a regression layer. No result depends on what it holds."""

    def __init__(self, regression: ShapeConstrainedRegression, state: State, knots: Tensor) -> None:
        self.regression, self.knots = regression, knots
        leaves = {name: _copy_to_leaf(tensor) for name, tensor in state.tensors.items()}
        self.state, self.has_python_functions = (
            State(leaves, state.settings),
            state.has_python_functions,
        )
        self.is_learned = any(leaf.requires_grad for leaf in leaves.values())
        self.may_be_fixed = (
            type(regression.solver) in (AutoSolver, TorchSolver)
            and not self.is_learned
            and not self.has_python_functions
        )
        self.programs: dict[bytes, _Entry] = {}
        self.last: tuple[Tensor, bool, Projected] | None = None

    def matches(self, regression: nn.Module, state: State, device: torch.device) -> bool:
        """Comparing values also detects edits of `.data`, which change no version counter."""
        own = self.state
        return (
            regression is self.regression
            and device == self.knots.device
            and state.settings == own.settings
            and state.tensors.keys() == own.tensors.keys()
            and all(
                tensor.requires_grad == leaf.requires_grad and _is_equal(tensor, leaf)
                for tensor, leaf in zip(state.tensors.values(), own.tensors.values())
            )
        )

    def project(self, targets: Tensor, unit: Tensor, state: State, exact: bool) -> Projected:
        """The fits to targets `(C, K)`. If `exact`, they have the targets' true gradient."""
        targets = targets if exact else targets.detach()
        if torch.is_grad_enabled() and self.has_python_functions:
            return self._read_fit(self.regression(self.knots, targets), targets)
        last = self.last
        if (
            last is None
            or last[1] != exact
            or targets.requires_grad > last[0].requires_grad
            or not _is_equal(targets, last[0])
        ):
            leaf = _copy_to_leaf(targets)
            last = self.last = leaf, exact, self._solve(leaf, unit, exact)
        leaf, _, projected = last
        if not leaf.requires_grad and not self.is_learned:
            return projected
        pairs = zip([leaf, *self.state.tensors.values()], [targets, *state.tensors.values()])
        tracked = [pair for pair in pairs if pair[1].requires_grad]
        if tracked and torch.is_grad_enabled():
            return reuse_graph(projected, *zip(*tracked))
        return map_tensors(projected, Tensor.detach)

    def _solve(self, targets: Tensor, unit: Tensor, exact: bool) -> Projected:
        if not targets.isfinite().all():
            raise ValueError("theta has become NaN or infinite: check the loss that trains it.")
        if self.may_be_fixed and not exact and (projected := self._solve_fixed(targets, unit)):
            return projected
        with torch.set_grad_enabled(targets.requires_grad or self.is_learned):
            fit = functional_call(self.regression, self.state.tensors, (self.knots, targets))
            return self._read_fit(fit, targets)

    def _read_fit(self, fit: Fit, targets: Tensor) -> Projected:
        result = _get_summary(fit).result
        problem, space = result.problem, result.problem.space
        design = space.design(self.knots[None])[0, 0]
        ridge = problem.cost.ridge[0] * (
            torch.arange(space.size, device=design.device) < space.rank
        )
        smoother = torch.linalg.solve(design.T @ design + len(design) * ridge.diag(), design.T).T
        rejected = ((targets - problem.cost.centre) @ smoother - result.z) @ design.T
        extension = fit._function.predictor.extension
        return Projected(
            problem, result.z, extension, fit._get_summary(), smoother.detach(), rejected.detach()
        )

    @cached_property
    def _template(self) -> LiveSummary:
        """The general solve of constant targets, which gives the features and the constraints."""
        with torch.no_grad():
            return _get_summary(self.regression(self.knots, torch.zeros_like(self.knots[:, 0])))

    def _solve_fixed(self, targets: Tensor, unit: Tensor) -> Projected | None:
        values, scale = to_numpy(targets), to_numpy(unit.double())
        growth = max(1.0, float((values.std(1, keepdims=True) / scale).max()))
        scale = scale * SCALE_STEP ** int(np.log(growth) / np.log(SCALE_STEP))
        if (entry := self.programs.get(scale.tobytes())) is None:
            if (entry := self._build_program(targets, targets.new_tensor(scale))) is None:
                self.may_be_fixed = False
                return None
            kept = list(self.programs.items())[1 - MAX_CACHED_PROGRAMS :]
            self.programs = dict([*kept, (scale.tobytes(), entry)])
        program, extension, features = entry
        solution, free_solution, solved = program.solve(values)
        z, free_z = (torch.from_numpy(a).to(targets.device) for a in (solution, free_solution))
        if not solved.all():
            index, regression = np.flatnonzero(~solved), self.regression
            driver = Driver(regression.method, regression.solver)
            z[index.tolist()] = driver.solve(program.pose(targets).select(index)).z

        def summarise() -> Summary:
            template, problem = self._template, program.pose(targets)
            settings = ((tuple(SETTINGS),),)
            last = template.result.last
            result = Result(problem, z, z.new_tensor(scale), {}, program.status, settings, last)
            bound = replace(template.bound, source=problem)
            return replace(template, result=result, bound=bound)()

        rejected = (free_z - z) @ program.design.T
        smoother = torch.from_numpy(program.smoother).to(z.device)
        return Projected(program.problem, z, extension, summarise, smoother, rejected, features)

    def _build_program(self, targets: Tensor, scale: Tensor) -> _Entry | None:
        regression, template = self.regression, self._template.result.problem
        program = build_fixed_program(template, regression.method, self.knots, targets, scale)
        if program is None:
            return None
        clamps = any(constraint.clamps_outside for constraint in regression.constraints)
        extension = build_extension(program.problem, regression.outside, True, clamps, scale, None)
        if template.domain.inputs > 1:
            return program, extension, None
        # The template's centre is zero, so unit vectors give the features themselves.
        identity = torch.eye(template.space.size, dtype=scale.dtype, device=scale.device)
        features = Curves.from_predictor(build_predictor(template, identity, extension, None))
        is_tabulated = isinstance(features.expansion, Interpolant)
        return program, extension, FeatureCurves(features) if is_tabulated else None


def _get_summary(fit: Fit) -> LiveSummary:
    assert isinstance(fit._summary, LiveSummary)
    return fit._summary


def _copy_to_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return first.device == second.device and first.equal(second)
