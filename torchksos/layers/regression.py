"""The layer that fits a function of a given shape to data."""

import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchksos.arrays import limit_numpy_threads
from torchksos.constraints.base import Constraint, Signature
from torchksos.constraints.labels import resolve_labels
from torchksos.domains.box import Box
from torchksos.driver import Driver, WarmStarts
from torchksos.errors import UnsupportedError
from torchksos.features.centres import Sites
from torchksos.features.feature_map import FeatureMap
from torchksos.features.warp import Warp
from torchksos.fits.fit import Fit, Plan
from torchksos.fits.result import build_fit
from torchksos.fits.summary import Adaptation
from torchksos.kernels.base import BaseKernel
from torchksos.kernels.radial import Gaussian
from torchksos.layers.adaptation import (
    RescaledKernel,
    list_candidates,
    load_adaptation,
    select_adaptation,
    take_subsample,
)
from torchksos.layers.call import Call
from torchksos.layers.equations import EquationKernel, needs_equation_kernel, resolve_outside
from torchksos.layers.flat_gradient import attach_flat_gradient
from torchksos.layers.newton import Newton
from torchksos.layers.preparation import (
    build_conditions,
    collect_anchors,
    drop_vacuous_constraints,
    hull,
    validate_domain_size,
    validate_invariant_sets,
)
from torchksos.objectives.cost import Cost, build_cost
from torchksos.objectives.dataset import Dataset, broadcast_batches
from torchksos.objectives.likelihoods import Likelihood, validate_loss
from torchksos.objectives.losses import Loss, Squared
from torchksos.objectives.mixture import MixtureFeatures, append_mixture, attach_mixture
from torchksos.objectives.problem import Problem
from torchksos.objectives.statistics import Sample, Total
from torchksos.parameters import Positive
from torchksos.planning.base import Method
from torchksos.planning.soc import SOC
from torchksos.solvers import Solver, as_solver
from torchksos.tables import ColumnSchema
from torchksos.tensors import as_float64, eager, register_value, validate_no_function_transform

_SQUARED = Squared()


class ShapeConstrainedRegression(nn.Module):
    """Kernel regression under shape constraints, differentiable in all that it is given.

    It minimises `Σ_q (weighted mean of output q's loss + ridge · ‖f_q‖²)` over the functions of
    the kernel that meet the constraints on the domain.

    Args:
        constraints: Shapes such as `Increasing()`. They combine with each other and any loss.
        outputs: Q for a vector-valued fit; None for a scalar one.
        kernel: By default `Gaussian()`, scaled to each input's range.
        domain: The box where the constraints hold. Required when x is batched or requires grad.
            By default the smallest box around the rows that count, the pins and the regions.
        ridge: λ in the user's units. By default it is chosen from each problem's data. It is kept
            above 1e-7 once the units are taken out.
        loss: `Squared()`, `Pinball(levels)`, `Huber(delta)`, or a `Likelihood` such as
            `Logistic()`. The fit and its constraints are then on the scale of the link.
        method: `SOC()` guarantees the constraints; `Sampled` and `KSoS` meet them at points.
        intercept: Whether each output has a constant that the ridge does not touch.
        intercept_ridge: A penalty on the squared intercepts.
        solver: `"auto"`, `"cvxpylayers"`, `"torch"` or a solver object.
        outside: Beyond the domain: `"auto"` keeps the constraints or raises; `"linear"` follows
            the tangent, `"clamp"` keeps the value at the edge and `"raise"` refuses.
        on_failure: `"raise"`; or `"mask"`, which gives a failed problem finite values, zero
            gradients and `fit.ok == False`.
        learn: Whether the ridge, and the bandwidth of the default kernel, are trained.
        warm_start: Whether the torch solver starts from the last call's answer. That saves steps
            when the data stay and the parameters move little.
        adaptive: Whether each call chooses the default bandwidth and a warp of the inputs by the
            evidence. It does if the problems share an x that needs no gradient, and neither a
            bandwidth, a warp nor `components` is given. `adapt` and `tune`
            make the choice permanent.
        warp: A `Warp` of the inputs, which may be learned.
        components: K, to fit `y = Σ_k m_k f_k(x)` with the weights `mixture=` of each call. Each
            f_k meets the constraints, so the fit meets them for all weights.
        surrogate: Whether a monotone fit that comes out flat gives x a gradient that orders the
            samples by their targets. Its true gradient is zero. All other gradients are true ones.

    Example:
        >>> import torchksos as ks
        >>> x = torch.linspace(0, 1, 50)
        >>> layer = ks.ShapeConstrainedRegression([ks.Increasing(), ks.Concave()])
        >>> fit = layer(x, x.sqrt() + 0.1 * torch.randn(50))
        >>> fit.certify().holds
        True
    """

    intercept_ridge: Any
    #: The factors on the default bandwidths: empty while each call chooses its own, one per input
    #: after `adapt`, and the scalar one for a layer that never adapts.
    bandwidth_factors: Tensor

    def __init__(
        self,
        constraints: Iterable[Constraint] | Constraint = (),
        *,
        outputs: int | None = None,
        kernel: BaseKernel | None = None,
        domain: Box | None = None,
        ridge: Any = None,
        loss: Loss | None = None,
        method: Method | None = None,
        intercept: bool = True,
        intercept_ridge: Any = None,
        solver: Solver | str = "auto",
        outside: str = "auto",
        on_failure: str = "raise",
        learn: bool = True,
        warm_start: bool = False,
        adaptive: bool = True,
        warp: Warp | None = None,
        components: int | None = None,
        surrogate: bool = True,
    ) -> None:
        super().__init__()
        self.constraints: Any = nn.ModuleList(as_constraints(constraints))
        self.kernel = _validate_type("kernel", kernel, BaseKernel, "Gaussian()") or Gaussian(
            learn=learn
        )
        self.loss = _validate_type("loss", loss, Loss, "Squared()") or Squared()
        validate_loss(self.loss)
        self.method = _validate_type("method", method, Method, "SOC()") or SOC()
        self.domain = _validate_type("domain", domain, Box, "Box(lower, upper)")
        self.ridge = (
            ridge
            if isinstance(ridge, Positive)
            else Positive("ridge", ridge, learn=learn, zero=True)
        )
        if self.ridge.theta.ndim:
            raise ValueError("ridge must be one number.")
        if outputs is not None and (outputs != int(outputs) or outputs < 1):
            raise ValueError(f"outputs must be a positive integer or None, not {outputs}.")
        if outputs is not None and self.loss.curves:
            raise UnsupportedError("Pinball with several levels takes a scalar y: drop outputs=.")
        if components is not None and (components != int(components) or components < 1):
            raise ValueError(f"components must be a positive integer or None, not {components}.")
        if components is not None and (outputs is not None or self.loss.curves):
            raise UnsupportedError(
                "components= fits one scalar function: drop outputs=, or give Pinball one level."
            )
        self.components, self.surrogate = components and int(components), bool(surrogate)
        if intercept_ridge is not None and not 0 <= as_float64(intercept_ridge) < math.inf:
            raise ValueError(f"intercept_ridge must not be negative, but is {intercept_ridge}.")
        register_value(self, "intercept_ridge", intercept_ridge)
        self.outputs, self.intercept = outputs and int(outputs), bool(intercept)
        self.solver = as_solver(solver)
        self.outside = _validate_choice("outside", outside, ("auto", "linear", "clamp", "raise"))
        self.on_failure = _validate_choice("on_failure", on_failure, ("raise", "mask"))
        self._warm: WarmStarts | None = OrderedDict() if warm_start else None
        self.warp = _validate_type("warp", warp, Warp, "Warp.from_samples(x)")
        is_adaptive = adaptive and not components and warp is None
        self.register_buffer("bandwidth_factors", torch.ones((0,) if is_adaptive else ()))
        if self.domain and not self.domain.scalar:
            self.kernel.set_inputs(self.domain.inputs)
            self.method.set_inputs(self.domain.inputs)

    @eager
    @limit_numpy_threads()
    def forward(
        self,
        x: Any = None,
        y: Any = None,
        weights: Any = None,
        mask: Any = None,
        constraints: Iterable[Constraint] | Constraint | None = None,
        domain: Box | None = None,
        *,
        offset: Any = None,
        mixture: Any = None,
        plan: Plan | None = None,
    ) -> Fit:
        """Solve. Leading axes broadcast, and are independent problems.

        Args:
            x: `(..., N, d)`, or `(N,)`. Without x and y, the fit is the function of least norm.
            y: `(..., N)`, or `(..., N, Q)` when `outputs` is set.
            weights: Non-negative, per row; with as many axes as y, per row and output.
            mask: Shaped like weights; false where an entry is missing, and may be NaN.
            constraints: More constraints, for this call.
            domain: The domain of this call.
            offset: Shaped like weights; it is added to `f(x)` before the loss is taken.
            mixture: `(..., N, K)` for a layer with `components=K`; each row is on the simplex.
            plan: An earlier fit's `plan`, to use as it is.
        """
        if (x is None) != (y is None) or (
            x is None and any(a is not None for a in (weights, mask, offset, mixture))
        ):
            raise TypeError("Give both x and y, or no data at all for the function of least norm.")
        validate_no_function_transform()
        dataset = self._read_dataset(x, y, weights, mask, offset)
        dataset = dataset and attach_mixture(dataset, mixture, self.components)
        call = self._read_call(dataset, constraints, domain)
        adaptation = self._get_adaptation(call, plan)
        if warp := self.warp or adaptation.warp:
            call = call.apply_warp(warp)
        space = self._build_space(call, adaptation.factors, plan)
        conditions = tuple(drop_vacuous_constraints(call.conditions, space, call.names))
        dataset, device = call.dataset, call.signature.device
        loss_space, loss_dataset = space, dataset
        if dataset is not None and self.components:
            loss_space = MixtureFeatures.from_components(space)
            loss_dataset = append_mixture(dataset)

        def compute_cost(dataset: Dataset | None, ridge: Positive, loss: Loss = _SQUARED) -> Cost:
            sample = self._sample(dataset, space.intercept) if dataset else None
            return build_cost(loss_space, sample, loss, ridge, self.intercept_ridge, device)

        def solve(cost: Cost, plan: Plan | None) -> Fit:
            if isinstance(loss_space, MixtureFeatures):
                cost = loss_space.convert_cost(cost)
            problem = Problem(space, call.domain, conditions, call.names, call.batch, cost)
            driver = Driver(self.method, self.solver, self.on_failure == "mask", self._warm)
            result = driver.solve(problem.truncated(), plan.settings if plan else None)
            if self.surrogate and dataset and dataset.x.requires_grad and result.z.requires_grad:
                result = attach_flat_gradient(result, dataset, self._total() or _identity)
            return build_fit(
                result,
                driver,
                outside=resolve_outside(self.outside, self.kernel, conditions),
                hard=self.method.hard,
                clamps=any(shape.clamps_outside for shape in call.constraints),
                vector=bool(self.outputs or self.loss.curves or self.components),
                dataset=dataset,
                warp=call.warp,
                adaptation=adaptation,
            )

        if loss_dataset is not None and isinstance(self.loss, Likelihood):
            newton = Newton(loss_dataset, loss_space, compute_cost, solve)
            return newton.run(self.loss, self.ridge, plan)
        return solve(compute_cost(loss_dataset, self.ridge, self.loss), plan)

    @property
    def adaptive(self) -> bool:
        """Whether each call may choose its own bandwidth and warp."""
        return not self.bandwidth_factors.numel()

    @eager
    def adapt(
        self,
        x: Any,
        y: Any,
        weights: Any = None,
        mask: Any = None,
        *,
        domain: Box | None = None,
        offset: Any = None,
    ) -> None:
        """Choose the bandwidth and the warp from these data, and keep them for all later calls.

        Call it before training on minibatches. The choice is part of `state_dict`. A layer that was
        built with `adaptive=False` or `warp=`, or loaded from 0.2.0, stays as it is.
        """
        if not self.bandwidth_factors.ndim:
            return
        call = self._read_call(self._read_dataset(x, y, weights, mask, offset), None, domain)
        adaptation = self._select_adaptation(call)
        self.warp = adaptation.warp and adaptation.warp.to(self.ridge.theta.device)
        factors = adaptation.factors or (1.0,) * call.domain.inputs
        self.bandwidth_factors = self.bandwidth_factors.new_tensor(factors)

    def default_domain(
        self, x: Tensor, constraints: Sequence[Constraint] = (), schema: ColumnSchema | None = None
    ) -> Box:
        """The smallest box around points `(N, d)`, the pins and the regions."""
        signature = self._signature(x.shape[-1], x.device)
        resolved = resolve_labels([*self.constraints, *constraints], schema)
        return hull(x, build_conditions(resolved, signature))

    def _signature(self, inputs: int, device: torch.device) -> Signature:
        outputs = self.outputs or self.loss.curves or self.components or 1
        return Signature(inputs, outputs, self.outputs is not None, device)

    def _total(self) -> Total | None:
        """How to sum over the processes that share the rows, if there are several."""
        return None

    def _sample(self, rows: Dataset, intercept: bool) -> Sample:
        return Sample.of(rows, intercept, self._total() or _identity)

    def _take_subsample(self, dataset: Dataset) -> Dataset:
        return take_subsample(dataset)

    def _read_dataset(self, x: Any, y: Any, weights: Any, mask: Any, offset: Any) -> Dataset | None:
        if x is None:
            return None
        dataset = Dataset.read(x, y, weights, mask, self.outputs, offset)
        if dataset.offset is None or isinstance(self.loss, Likelihood):
            return dataset
        return replace(dataset, y=dataset.y - dataset.offset, offset=None)

    def _read_call(self, rows: Dataset | None, constraints: Any, domain: Box | None) -> Call:
        shapes = [*self.constraints, *as_constraints(constraints), *self.loss.constraints()]
        shapes = resolve_labels(shapes, rows.schema if rows else None)
        domain = _validate_type("domain", domain, Box, "Box(lower, upper)") or self.domain
        if rows is not None:
            inputs, device = rows.x.shape[-1], rows.x.device
        elif domain is None:
            raise ValueError("A fit without data needs domain=Box(lower, upper).")
        else:
            shown = (shape.inputs() or 1 for shape in shapes if domain.scalar)
            inputs, device = max(shown, default=domain.inputs), self.ridge.theta.device
        signature = self._signature(inputs, device)
        conditions = build_conditions(shapes, signature)
        if domain is None and rows is not None:
            if rows.batched:
                raise ValueError("A batch of x needs domain=Box(lower, upper), which all share.")
            if rows.x.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    "x requires grad, which a default domain cannot follow: pass domain=Box(...)."
                )
            domain = hull(rows.counted_x(), conditions)
        assert domain is not None
        domain = domain.expand(inputs, "The domain")
        validate_domain_size(domain)
        conditions = [piece for c in conditions for piece in c.split_pieces(domain, device)]
        batches = [shape for condition in conditions for shape in condition.batch_shapes()]
        batch = broadcast_batches(batches + (rows.batch_shapes() if rows else []))
        conditions = [condition.flattened(batch) for condition in conditions]
        rows = rows and rows.flattened(batch)
        return Call(rows, shapes, tuple(map(repr, shapes)), conditions, domain, batch, signature)

    def _get_adaptation(self, call: Call, plan: Plan | None) -> Adaptation:
        if self.adaptive:
            return self._select_adaptation(call) if plan is None else plan.adaptation
        factors = self.bandwidth_factors.tolist() if self.bandwidth_factors.ndim else [1.0]
        return Adaptation(None if set(factors) == {1.0} else tuple(factors))

    def _select_adaptation(self, call: Call) -> Adaptation:
        dataset = call.dataset
        if dataset is None or dataset.batched or dataset.x.requires_grad:
            return Adaptation()
        inputs, warps = call.domain.inputs, self.method.hard
        if not (candidates := list_candidates(self.kernel, inputs, call.conditions, warps)):
            return Adaptation()
        return select_adaptation(self._take_subsample(dataset), call.domain, candidates, self.loss)

    def _build_space(
        self, call: Call, factors: tuple[float, ...] | None, plan: Plan | None
    ) -> FeatureMap:
        domain, rows, device = call.domain, call.dataset, call.signature.device
        anchors = collect_anchors(self.method, call.conditions, domain, device)
        sites = Sites(domain, device, anchors=anchors)
        if rows is not None and self._total() is None:
            sites = replace(sites, rows=rows.x, counted=rows.counted())
        kernel = self.kernel if factors is None else RescaledKernel(self.kernel, factors)
        if needs_equation_kernel(self.kernel, call.conditions):
            kernel = EquationKernel(kernel)
        outputs, centres = call.signature.outputs, plan.centres if plan else None
        space = FeatureMap.build(kernel, sites, outputs, self.intercept, centres, call.conditions)
        space.validate_batch_size(call.batch.numel())
        if self.method.hard:
            validate_invariant_sets(call.constraints, space)
        return space

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        load_adaptation(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *others)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_warm": None if self._warm is None else OrderedDict()}

    def extra_repr(self) -> str:
        return f"outputs={self.outputs}, domain={self.domain}, solver={self.solver}"


def _identity(tensor: Tensor) -> Tensor:
    return tensor


def _validate_type(name: str, value: Any, kind: type, example: str) -> Any:
    if value is not None and not isinstance(value, kind):
        raise TypeError(f"{name} must be an object such as {example}, not {value!r}.")
    return value


def _validate_choice(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}.")
    return value


def as_constraints(given: Any) -> list[Constraint]:
    single = not isinstance(given, Iterable) or isinstance(given, str)
    listed = [] if given is None else [given] if single else list(given)
    for item in listed:
        if not isinstance(item, Constraint):
            raise TypeError(f"A constraint must be an object such as Increasing(), not {item!r}.")
    return listed
