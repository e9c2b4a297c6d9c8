"""The result of a layer's call."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchksos.constraints.base import as_order
from torchksos.constraints.conditions import AffineConstraint
from torchksos.constraints.warping import compute_chain_factors
from torchksos.domains.box import Box
from torchksos.errors import Error, UnsupportedError
from torchksos.features.warp import BoundWarp
from torchksos.fits.certificate import Certificate, Report
from torchksos.fits.fitted import FittedFunction
from torchksos.fits.interval import IntervalPredictor, Posterior
from torchksos.fits.proof import certify_coefficients
from torchksos.fits.squares import InequalitySquares
from torchksos.fits.summary import Plan, Summary
from torchksos.objectives.losses import Loss
from torchksos.solvers import Status
from torchksos.tables import check_alignment, read_numbers
from torchksos.tensors import eager, map_tensors


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """An immutable, differentiable snapshot of fitted functions, one per problem of the batch.

    `fit(x)` takes points `(..., M, d)` whose leading axes broadcast with the batch, and gives
    `(..., M)`, with a last axis for outputs or quantile levels. A vector is M points when there
    is one input, and otherwise one point, whose result has no axis M. A fit with `components=K`
    gives the K components, and `fit(x, mixture=m)` their mixture with weights `(..., M, K)`.
    """

    _function: FittedFunction
    #: Their tensors have one flat batch axis, and their `constraint_index` indexes `_names`.
    _constraints: tuple[AffineConstraint, ...]
    _names: tuple[str, ...]
    #: A function until `detach`, so that a training step computes only the values that it reads.
    _summary: Summary | Callable[[], Summary]
    #: Likewise; None where the loss or the kernel has no intervals.
    _posterior: Posterior | Callable[[], Posterior] | None = None
    #: The loss, if it has a link.
    _likelihood: Loss | None = None

    @eager
    def __call__(self, x: Any, *, mixture: Any = None) -> Tensor:
        return self._function.evaluate(
            x, (0,) * self.domain.inputs, allow_nan=False, mixture=mixture
        )

    @eager
    def derivative(self, x: Any, order: Any = 1, *, mixture: Any = None) -> Tensor:
        """`∂^order f` at x, for a multi-index; with one input, an integer."""
        return self._function.evaluate(
            x, as_order(order, self.domain.inputs), allow_nan=False, mixture=mixture
        )

    @eager
    def predict_mean(self, x: Any, offset: Any = None, *, mixture: Any = None) -> Tensor:
        """The inverse link of `fit(x) + offset`: a probability, an expected count or a mean."""
        check_alignment(x=x, offset=offset)
        return self._apply_inverse_link(self(x, mixture=mixture), offset, mixture is not None)

    @eager
    def predict_interval(self, x: Any, level: float = 0.95, offset: Any = None) -> Tensor:
        """A pointwise confidence interval of `predict_mean`, with a last axis (lower, upper).

        It is an interval for the mean of y at x, not for a new observation.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie strictly between 0 and 1, such as 0.95, not {level}.")
        check_alignment(x=x, offset=offset)
        function, posterior = self._function, self._get_posterior()
        if posterior is None:
            raise UnsupportedError(
                "Intervals need a fit to data, under Squared() or a likelihood and with a scalar "
                "kernel and no components=. A fit that 0.2.0 stored has none: fit again."
            )
        predictor: Any = IntervalPredictor(function.predictor, posterior, level)
        layout = function.batch, True, function.result_dtype, function.schema
        ends = FittedFunction(predictor, *layout).evaluate(x, (0,) * self.domain.inputs, False)
        ends = ends.unflatten(-1, (-1, 2))
        ends = ends if function.vector else ends.squeeze(-2)
        return torch.stack([self._apply_inverse_link(end, offset) for end in ends.unbind(-1)], -1)

    def _apply_inverse_link(self, values: Tensor, offset: Any, is_mixed: bool = False) -> Tensor:
        if offset is not None:
            given = read_numbers(offset, "offset").to(values)
            is_per_point = self._function.vector and not is_mixed and given.ndim < values.ndim
            shift = given.unsqueeze(-1) if is_per_point else given
            sizes = zip(shift.shape[::-1], values.shape[::-1])
            if shift.ndim > values.ndim or any(own not in (1, size) for own, size in sizes):
                raise ValueError(
                    f"offset has the shape {tuple(given.shape)}, which does not broadcast to the "
                    f"predictions' {tuple(values.shape)}."
                )
            values = values + shift
        return values if self._likelihood is None else self._likelihood.inverse_link(values)

    def _get_posterior(self) -> Posterior | None:
        return self._posterior() if callable(self._posterior) else self._posterior

    @eager
    def certify(self) -> Certificate:
        """Prove each constraint on its whole region, or find a point where it fails."""
        predictor, summary = self._function.predictor, self._get_summary()
        reports = certify_coefficients(
            list(predictor.bases),
            predictor.groups,
            predictor.coefficients,
            predictor.intercept,
            self.domain,
            self._constraints,
            self._names,
            summary.scale,
        )
        if predictor.warp is not None:
            reports = [self._unwarp_report(*item, predictor.warp) for item in enumerate(reports)]
        reports = [self._reshape_report(report, summary.ok) for report in reports]
        return Certificate(tuple(reports), bool(summary.ok.all()))

    def _unwarp_report(self, constraint_index: int, report: Report, warp: BoundWarp) -> Report:
        """The report in the user's inputs, where slopes have the chain rule's factor."""
        point = warp.invert(report.worst_point)
        conditions = [
            condition
            for condition in self._constraints
            if condition.constraint_index == constraint_index
        ]
        least, factor, greatest = compute_chain_factors(conditions, warp, point)
        return replace(
            report,
            lower_bound=report.lower_bound * least.where(report.lower_bound > 0, greatest),
            worst_value=report.worst_value * factor,
            worst_point=point,
        )

    def _reshape_report(self, report: Report, ok: Tensor) -> Report:
        """The report in the batch's shape. Nothing is proved of a problem that failed."""
        report = replace(report, proved=report.proved & ok, violated=report.violated & ok)
        return map_tensors(report, lambda t: t.reshape((*self.batch_shape, *t.shape[1:])))

    def _get_summary(self) -> Summary:
        return self._summary if isinstance(self._summary, Summary) else self._summary()

    def _reshape_values(self, values: Tensor) -> Tensor:
        return values.reshape(self.batch_shape).to(self._function.result_dtype)

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size(self._function.batch)

    @property
    def domain(self) -> Box:
        return self._function.predictor.extension.domain

    @property
    def status(self) -> Status:
        """Which solver ran, and on how large a program."""
        return self._get_summary().status

    @property
    def ok(self) -> Tensor:
        """Whether each problem was solved; false only under `on_failure="mask"`."""
        return self._get_summary().ok.reshape(self.batch_shape)

    @property
    def errors(self) -> list[Error]:
        """What `on_failure="mask"` kept from being raised, in the batch's order."""
        errors = self._get_summary().errors
        return [errors[index] for index in sorted(errors)]

    @property
    def plan(self) -> Plan:
        """The centres and the covering of the whole call."""
        return self._get_summary().plan

    @property
    def objective(self) -> Tensor:
        """The minimised value: the weighted mean loss plus the penalties."""
        return self._reshape_values(self._get_summary().objective)

    @property
    def norm(self) -> Tensor:
        """The RKHS norm, over all outputs and without the intercepts."""
        return self._reshape_values(self._get_summary().norm)

    @property
    def ridge(self) -> Tensor:
        """The λ that was used."""
        return self._reshape_values(self._get_summary().ridge)

    @property
    def bandwidth(self) -> Tensor:
        """The bandwidths that were used: one per input, of each summand of the kernel in turn."""
        predictor = self._function.predictor
        scales = [module.scale for module in predictor.bases.modules() if hasattr(module, "origin")]
        bandwidths = torch.cat(scales) if scales else predictor.intercept.new_zeros(0)
        return bandwidths.to(self._function.result_dtype)

    @property
    def warp(self) -> BoundWarp | None:
        """The map of points `(..., d)` to the inputs that the kernel saw; None without a warp."""
        return self._function.predictor.warp

    @property
    def intercept(self) -> Tensor:
        """The unpenalised constant, with a last axis for outputs or levels."""
        values = self._function.predictor.intercept.reshape(*self.batch_shape, -1)
        return (values if self._function.vector else values[..., 0]).to(self._function.result_dtype)

    @property
    @eager
    def gap(self) -> Tensor:
        """How far the objective can be above that of the exact constraints, over these features.

        It takes one more solve, with the constraints at the covering's nodes only.
        """
        summary = self._get_summary()
        gap = summary.objective.detach() - summary.compute_lower_bound()
        return self._reshape_values(gap.clamp_min(0).where(summary.ok, 0))

    @property
    def distance_bound(self) -> Tensor:
        """`sqrt(gap / ridge)`, which bounds the RKHS distance to the exact optimum."""
        return (self.gap / self.ridge.detach()).sqrt()

    @property
    def squares(self) -> list[InequalitySquares]:
        """Under `KSoS`, the sum-of-squares function of each inequality; otherwise empty."""
        index = self._function.get_problem_indices()
        return [function.select(index) for function in self._get_summary().squares]

    def __len__(self) -> int:
        if not self.batch_shape:
            raise TypeError("This fit is not a batch: call it on points, as in fit(x).")
        return self.batch_shape[0]

    def __iter__(self) -> Iterator["Fit"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, key: Any) -> "Fit":
        """The fits of some problems, indexed like a tensor of the batch's shape."""
        index = self._function.get_problem_indices()[key]
        flat_index = index.flatten()

        def select_posterior() -> Posterior:
            posterior = self._get_posterior()
            assert posterior is not None
            return posterior.select(flat_index)

        constraints = tuple(constraint.select(flat_index) for constraint in self._constraints)
        return replace(
            self,
            _function=self._function.select(index),
            _constraints=constraints,
            _summary=lambda: self._get_summary().select(flat_index),
            _posterior=None if self._posterior is None else select_posterior,
        )

    def detach(self) -> "Fit":
        """The same fit without gradients and without the solver's workspace."""
        with torch.no_grad():
            evaluated = replace(
                self, _summary=self._get_summary(), _posterior=self._get_posterior()
            )
            return map_tensors(evaluated, Tensor.detach)

    @eager
    def to_module(self, *, differentiable: bool = False) -> FittedFunction:
        """The predictions alone, as a module that can be saved and exported.

        Args:
            differentiable: Whether gradients go on from its buffers to the layer and the data, as
                `odeint_adjoint(..., adjoint_params=module.buffers())` needs.
        """
        if differentiable:
            module = map_tensors(self._function, lambda tensor: tensor)
        else:
            module = copy.deepcopy(map_tensors(self._function, Tensor.detach))
        for basis in module.predictor.bases:
            # The coefficients already contain this r × r matrix.
            del basis.transform
        for child in module.modules():
            # safetensors refuses tensors that are strided or share their memory.
            for name, buffer in child._buffers.items():
                if buffer is not None:
                    child._buffers[name] = buffer.clone(memory_format=torch.contiguous_format)
        return module

    def __repr__(self) -> str:
        names = ", ".join(self._names)
        batch = f", batch={tuple(self.batch_shape)}" if self.batch_shape else ""
        return f"Fit([{names}], domain={self.domain}{batch}, solver={self.status.solver!r})"
