"""The regressor, the quantile regressor and the classifier."""

import copy
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import d2_pinball_score
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_array, column_or_1d
from torch import Tensor

from torchksos.kernels.base import BaseKernel
from torchksos.objectives.likelihoods import Gamma, Logistic, Poisson, Tweedie
from torchksos.objectives.losses import Loss, Pinball, Squared
from torchksos.sklearn.base import TableEstimator
from torchksos.tables import read_numbers

_LOSSES_BY_NAME = {
    "squared_error": Squared,
    "absolute_error": Pinball,
    "poisson": Poisson,
    "gamma": Gamma,
}


class _Regressor(RegressorMixin, TableEstimator):
    def _read_targets(self, y: Any, weights: Tensor | None) -> np.ndarray:
        y = y if np.iscomplexobj(np.asarray(y)) else read_numbers(y, "y").numpy(force=True)
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return y if self.__sklearn_tags__().target_tags.multi_output else column_or_1d(y, warn=True)

    def predict(self, X: Any) -> np.ndarray:
        """Values `(N,)` on the scale of y, with a last axis for several outputs or quantiles."""
        return self._predict_mean(self._encode(X))


class ShapeConstrainedRegressor(_Regressor):
    """Regression on a table, with a shape that provably holds and a model chosen by the evidence.

    X may hold numbers, dates, booleans, strings, categories and missing values.

    Args:
        constraints: `{column: shapes}`, where a shape is `"increasing"`, `"decreasing"`,
            `"convex"`, `"concave"` or an object such as `Increasing(max_slope=2)`; or a list such
            as `[Increasing("age"), NonNegative()]`. A column is a name or an index.
        monotonic_cst: 1, 0 or -1 for each column, or `{column: sign}`.
        loss: `"squared_error"`, `"absolute_error"`, `"poisson"`, `"gamma"`, or an object such as
            `Huber(delta)` or `Tweedie(power)`. Under a log link the constraints bind the logarithm.
        kernel: `"auto"` for the table model, `"additive"` for the same without a link, or a kernel.
        interactions: `"auto"` adds the pairs of columns that the evidence supports; or the groups
            of two or three columns; or None.
        ridge: A fixed λ; by default it is chosen from the data.
        domain: A `Box`, or `{column: (lower, upper)}`; by default the training samples' ranges.
        outside: The rule beyond the domain, as for the layer.
        tune: False keeps the default bandwidths: of your kernel, or of a Gaussian kernel that is
            additive with over two inputs. Otherwise your kernel is tuned on held-out loss.
        folds: The number of folds for tuning your kernel, or a splitter.
        solver: As for the layer, but `"auto"` is `"torch"` for the table model.
        device: Where to solve and predict; `"auto"` is CUDA if there is one.
        random_state: It decides the folds, and the subsample of a large table's evidence.
        verbose: Whether to show progress; `"auto"` shows it for long fits only.

    Attributes:
        encoder_: Its `encode(X)` gives the numeric inputs of `fit_`.
        layer_: The layer, with the kernel and the ridge that were chosen.
        fit_: Its `Fit`.
        link_: None, or the increasing `Fit` that maps the values of `fit_` to predictions.
        tuning_: The record of `tune_table` or of `tune`, or None.

    Example:
        >>> x = np.linspace(0, 1, 40)[:, None]
        >>> y = x[:, 0] ** 2 + 0.1 * np.sin(99 * x[:, 0])
        >>> model = ShapeConstrainedRegressor({0: "increasing"}).fit(x, y)
        >>> model.certify().holds
        True
    """

    def __init__(
        self,
        constraints: Any = None,
        *,
        monotonic_cst: Any = None,
        loss: Loss | str | None = "squared_error",
        kernel: BaseKernel | str = "auto",
        interactions: Any = "auto",
        ridge: float | None = None,
        domain: Any = None,
        outside: str = "auto",
        tune: bool = True,
        folds: Any = 5,
        solver: Any = "auto",
        device: Any = "auto",
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self._store_arguments(locals())

    def _build_loss(self) -> Loss:
        if isinstance(self.loss, Loss | None):
            return copy.deepcopy(self.loss) or Squared()
        if not isinstance(self.loss, str) or self.loss not in _LOSSES_BY_NAME:
            raise ValueError(
                f"loss must be one of {list(_LOSSES_BY_NAME)}, or an object such as Huber(1.0) or "
                f"Tweedie(1.5); not {self.loss!r}."
            )
        return _LOSSES_BY_NAME[self.loss]()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        has_log_link = self.loss in ("poisson", "gamma") or isinstance(self.loss, Tweedie)
        tags.target_tags.positive_only = has_log_link
        return tags


class ShapeConstrainedQuantileRegressor(_Regressor):
    """Quantile curves that are fitted jointly, keep their shape and do not cross.

    Args:
        quantile: A level in (0, 1); or increasing levels, which give predictions a last axis.
        non_crossing: Whether each level's curve must stay above the one before it.

    The other arguments and the attributes are those of `ShapeConstrainedRegressor`, but
    interactions are searched for only on request: each level multiplies their cost.

    Example:
        >>> x = np.linspace(0, 1, 40)[:, None]
        >>> y = x[:, 0] * (2 + np.sin(99 * x[:, 0]))
        >>> model = ShapeConstrainedQuantileRegressor(monotonic_cst=[1], quantile=[0.1, 0.9])
        >>> model.fit(x, y).predict(x).shape
        (40, 2)
    """

    def __init__(
        self,
        constraints: Any = None,
        *,
        monotonic_cst: Any = None,
        quantile: Any = 0.5,
        non_crossing: bool = True,
        kernel: BaseKernel | str = "auto",
        interactions: Any = None,
        ridge: float | None = None,
        domain: Any = None,
        outside: str = "auto",
        tune: bool = True,
        folds: Any = 5,
        solver: Any = "auto",
        device: Any = "auto",
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self._store_arguments(locals())

    def _build_loss(self) -> Pinball:
        return Pinball(self.quantile, self.non_crossing)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """D², the share of a constant's pinball loss that the fit saves, averaged over levels."""
        levels = self._build_loss().levels
        curves = self.predict(X).reshape(-1, len(levels)).T
        scores = (
            d2_pinball_score(y, curve, sample_weight=sample_weight, alpha=level)
            for level, curve in zip(levels, curves)
        )
        return float(sum(scores) / len(levels))


class ShapeConstrainedClassifier(ClassifierMixin, TableEstimator):
    """Logistic regression of two classes on a table, whose log-odds provably have a shape.

    An increasing fit to one column of scores is a smooth probability calibrator.

    The arguments and the attributes are those of `ShapeConstrainedRegressor`. The constraints bind
    the log-odds of `classes_[1]`, and `predict_interval` bounds its probability.

    Example:
        >>> x = np.linspace(0, 1, 60)[:, None]
        >>> y = np.where(x[:, 0] + 0.3 * np.sin(99 * x[:, 0]) > 0.5, "yes", "no")
        >>> model = ShapeConstrainedClassifier(monotonic_cst=[1]).fit(x, y)
        >>> model.predict([[0.1], [0.9]]).tolist()
        ['no', 'yes']
    """

    def __init__(
        self,
        constraints: Any = None,
        *,
        monotonic_cst: Any = None,
        kernel: BaseKernel | str = "auto",
        interactions: Any = "auto",
        ridge: float | None = None,
        domain: Any = None,
        outside: str = "auto",
        tune: bool = True,
        folds: Any = 5,
        solver: Any = "auto",
        device: Any = "auto",
        random_state: Any = 0,
        verbose: bool | str = "auto",
    ) -> None:
        self._store_arguments(locals())

    def _build_loss(self) -> Logistic:
        return Logistic()

    def _read_targets(self, y: Any, weights: Tensor | None) -> np.ndarray:
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(y)
        if (kind := type_of_target(y, input_name="y")) != "binary":
            raise ValueError(
                f"Only binary classification is supported. The type of the target is {kind}: wrap "
                "the classifier in OneVsRestClassifier."
            )
        self.classes_, codes = np.unique(y, return_inverse=True)
        if not np.ptp(codes if weights is None else codes[weights.numpy() > 0]):
            raise ValueError("y has one class among the samples with weight, and needs two.")
        return codes.astype(np.float64)

    def decision_function(self, X: Any) -> np.ndarray:
        """The log-odds `(N,)` of `classes_[1]`."""
        x = self._encode(X)
        return self.fit_(x).numpy(force=True)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probabilities `(N, 2)` of the classes."""
        probability = self._predict_mean(self._encode(X))
        return np.column_stack([1 - probability, probability])

    def predict(self, X: Any) -> np.ndarray:
        """The more probable class, `(N,)`."""
        indices = (self.decision_function(X) > 0).astype(int)
        return self.classes_[indices]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags
