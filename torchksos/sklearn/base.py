"""What the estimators share: reading a table, choosing the layer, and predicting."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    validate_data,
)
from torch import Tensor
from tqdm import tqdm

from torchksos.constraints.shapes import Increasing
from torchksos.domains.box import Box
from torchksos.fits.certificate import Certificate
from torchksos.fits.fit import Fit
from torchksos.kernels.additive import Additive
from torchksos.kernels.base import BaseKernel
from torchksos.layers.regression import ShapeConstrainedRegression
from torchksos.objectives.dataset import Dataset
from torchksos.objectives.losses import Loss
from torchksos.parameters import Positive
from torchksos.sklearn.columns import Columns
from torchksos.sklearn.encoding import TableEncoder
from torchksos.sklearn.summary import ModelSummary, compute_importances, summarise_model
from torchksos.solvers import Solver
from torchksos.tables import ColumnSchema, check_alignment, read_numbers, split_columns
from torchksos.tuning import Tuning, resolve_device, tune
from torchksos.tuning.link import LINK_CELL_COUNT
from torchksos.tuning.table import (
    Interactions,
    TableOptions,
    TableTuning,
    analyse_constraints,
    configure_layer,
)

#: Under `verbose="auto"`, progress shows after these seconds, and at once for this many entries.
PROGRESS_DELAY, PROGRESS_ENTRY_COUNT = 3.0, 2_000_000


class TableEstimator(BaseEstimator):
    """The base of the estimators. Subclasses build the loss and read the targets."""

    tuning_: Tuning | TableTuning | None
    link_: Fit | None

    def _store_arguments(self, arguments: dict[str, Any]) -> None:
        """Store the constructor's arguments unchanged, as scikit-learn asks."""
        for name in self._get_param_names():
            setattr(self, name, arguments[name])

    def _build_loss(self) -> Loss:
        raise NotImplementedError

    def _read_targets(self, y: Any, weights: Tensor | None) -> np.ndarray:
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Choose the model on these samples, then fit it. X is `(N, d)`, the weights `(N,)`."""
        check_alignment(X=X, y=y, sample_weight=sample_weight)
        validate_data(self, _validate_array(X), y, skip_check_array=True)
        weights = _read_weights(sample_weight)
        check_consistent_length(X, y, weights)
        targets = torch.tensor(self._read_targets(y, weights))
        mask = slice(None) if weights is None else weights > 0
        encoder, x = TableEncoder.fit_encode(X, mask, self._uses_table_model())
        targets, weights = targets[mask], None if weights is None else weights[mask]

        device = resolve_device(self.device)
        seed = check_random_state(self.random_state).randint(2**31)
        columns = Columns(encoder.schema, len(encoder.indicator_columns))
        options = TableOptions(
            ColumnSchema.for_numbers(x.shape[1], encoder.input_names),
            self._resolve_interactions(columns),
            encoder.level_counts,
            seed,
            allows_link=self.kernel == "auto" and self.ridge is None,
        )
        layer = self._build_layer(columns, options, x, targets).to(device)
        dataset = Dataset.read(x, targets, weights, None, layer.outputs)
        is_immediate = self.verbose is True or x.numel() > PROGRESS_ENTRY_COUNT
        delay, disable = 0 if is_immediate else PROGRESS_DELAY, not self.verbose
        with tqdm(bar_format="fit: {desc} [{elapsed}]", delay=delay, disable=disable) as bar:

            def report(stage: str) -> None:
                bar.set_description_str(stage, refresh=is_immediate)
                bar.update()

            tuning: Tuning | TableTuning | None = None
            working = None
            if self._uses_table_model():
                options = replace(options, report=report)
                tuning, working = configure_layer(layer, x, dataset.y, weights, None, options)
            if self.ridge is not None:
                layer.ridge = Positive("ridge", self.ridge, learn=False).to(device)
            # A constant y leaves nothing to tune, and may be one sample.
            if tuning is None and self.tune and (targets != targets[0]).any():
                settings = {"folds": self.folds, "seed": seed, "progress": self.verbose is True}
                report("tuning")
                tuning = tune(layer, x, targets, weights, device=device, **settings)
            report("solving")
            fit, link = (
                _fit_layer(
                    layer,
                    x,
                    *((working[0].view_as(targets), working[1]) if working else (targets, weights)),
                ),
                None,
            )
            if working is not None:
                report("calibrating the link")
                link = _fit_link(fit, layer.solver, x, targets, weights, seed)
        self.encoder_, self.layer_, self.tuning_ = encoder, layer, tuning
        self.fit_, self.link_, self.importances_ = fit, link, compute_importances(fit, x, weights)
        return self

    def _uses_table_model(self) -> bool:
        return isinstance(self.kernel, str) and bool(self.tune)

    def _resolve_interactions(self, columns: Columns) -> Interactions:
        if isinstance(self.interactions, str | None):
            return self.interactions
        return [columns.get_indices(group) for group in self.interactions]

    def _build_layer(
        self, columns: Columns, options: TableOptions, x: Tensor, y: Tensor
    ) -> ShapeConstrainedRegression:
        """The layer before tuning. The table model replaces its kernel."""
        groups, kernel = options.resolve_groups(), copy.deepcopy(self.kernel)
        if kernel not in ("auto", "additive") and (groups or not isinstance(kernel, BaseKernel)):
            raise ValueError(
                "kernel must be 'auto', 'additive' or, without interactions=, an object such as "
                f"Gaussian(); not {kernel!r}."
            )
        shapes = columns.resolve_constraints(self.constraints)
        shapes += columns.resolve_signs(self.monotonic_cst)
        # The table model solves each size of program once, which would not repay its compilation.
        solver = "torch" if self.solver == "auto" and self._uses_table_model() else self.solver
        settings: dict[str, Any] = {"solver": solver, "outside": self.outside}
        settings |= {"outputs": y.shape[1] if y.ndim > 1 else None, "loss": self._build_loss()}
        draft = ShapeConstrainedRegression(shapes, **settings)
        if isinstance(self.domain, Box):
            domain = columns.extend_box(self.domain)
        else:
            domain = columns.resolve_domain(self.domain, draft.default_domain(x))
        if kernel == "auto" and domain.inputs <= 2 and not groups:
            kernel = None
        elif isinstance(kernel, str):
            groups += analyse_constraints(draft, options.schema).required_groups
            kernel = None if self.tune else Additive(domain.inputs, interactions=groups)
        return ShapeConstrainedRegression(shapes, kernel=kernel, domain=domain, **settings)

    def _encode(self, X: Any) -> Tensor:
        check_is_fitted(self, "fit_")
        if not split_columns(_validate_array(X), "X")[1]:
            validate_data(self, X, reset=False, skip_check_array=True)
        return self.encoder_.encode(X)

    def _apply_link(self, values: Tensor) -> np.ndarray:
        if self.link_ is not None:
            values = self.link_(values.flatten()).view_as(values)
        return values.numpy(force=True)

    def _predict_mean(self, x: Tensor) -> np.ndarray:
        return self._apply_link(self.layer_.loss.inverse_link(self.fit_(x)))

    def _predict_interval(self, x: Tensor, level: float) -> np.ndarray:
        return self._apply_link(self.fit_.predict_interval(x, level))

    def predict_interval(self, X: Any, level: float = 0.95) -> np.ndarray:
        """A confidence interval of each prediction, with a last axis (lower, upper)."""
        return self._predict_interval(self._encode(X), level)

    def certify(self) -> Certificate:
        """Prove each constraint on the whole domain, and that the link, if any, is increasing."""
        check_is_fitted(self, "fit_")
        certificate = self.fit_.certify()
        if self.link_ is None:
            return certificate
        return Certificate(certificate.reports, certificate.solved and self.link_.certify().holds)

    def summary(self) -> ModelSummary:
        """Each term's degrees of freedom, importance and certificate. Print it for a table."""
        check_is_fitted(self, "fit_")
        return summarise_model(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self._uses_table_model()
        return tags


@torch.no_grad()
def _fit_layer(
    layer: ShapeConstrainedRegression, x: Tensor, y: Tensor, weights: Tensor | None
) -> Fit:
    return layer(x.to(layer.ridge.theta.device), y, weights).detach()


def _fit_link(
    fit: Fit, solver: Solver, x: Tensor, y: Tensor, weights: Tensor | None, seed: int
) -> Fit:
    """The increasing regression of y on the constrained fit's values."""
    values, y = fit(x).cpu().view(-1, 1), y.view(-1)
    layer = ShapeConstrainedRegression(Increasing(), solver=solver, outside="clamp")
    schema = ColumnSchema.for_numbers(1)
    options = TableOptions(schema, None, {}, seed, max_cell_count=LINK_CELL_COUNT)
    configure_layer(layer.to(fit.ok.device), values, y[:, None], weights, None, options)
    return _fit_layer(layer, values, y, weights)


def _validate_array(X: Any) -> Any:
    """X itself. Input that is not a table first passes scikit-learn's checks of shape and type."""
    if not split_columns(X, "X")[1]:
        check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
    if isinstance(X, Mapping):
        raise TypeError("X must be a table or an array, not a mapping: build a DataFrame from it.")
    return X


def _read_weights(sample_weight: Any) -> Tensor | None:
    if sample_weight is None:
        return None
    values = read_numbers(sample_weight, "sample_weight").numpy(force=True)
    weights = check_array(values, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.ndim != 1:
        raise ValueError(f"sample_weight must have the shape (N,), not {weights.shape}.")
    if (weights < 0).any() or not weights.any():
        raise ValueError("Sample weights must not be negative, and must not all be zero.")
    return torch.tensor(weights)
