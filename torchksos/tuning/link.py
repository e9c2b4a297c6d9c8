"""An increasing link between a table model and its target, where it lowers the held-out error."""

import numpy as np
import torch

from torchksos.tuning.evidence import Statistics, maximise_evidence
from torchksos.tuning.terms import build_number_column

#: The cells of the link's spline.
LINK_CELL_COUNT = 8
#: The candidates are `log(1 + a t)` for y scaled to t in [0, 1]; a negative a mirrors t.
LOG_SCALES = (3, 20, 150, -3)
#: The least slope of the link in a Gauss–Newton step, as a share of the mean slope.
MIN_SLOPE = 0.1


def transform_targets(y: np.ndarray) -> np.ndarray:
    """Standardised increasing functions `(N, C)` of a y `(N, 1)` that is not constant."""
    unit = (y - y.min()) / np.ptp(y)
    candidates = np.hstack(
        [np.log1p(a * unit) if a > 0 else -np.log1p(-a * (1 - unit)) for a in LOG_SCALES]
    )
    return (candidates - candidates.mean(0)) / candidates.std(0)


class Smoother:
    """An unconstrained spline regression of y `(N, 1)` of size one on predictions `(N, 1)`."""

    def __init__(self, prediction: np.ndarray, y: np.ndarray, weights: np.ndarray) -> None:
        self.ends = prediction.min(), prediction.max() + 1e-9
        self.term = build_number_column(prediction[:, 0], 0, self.ends, LINK_CELL_COUNT, 1).term
        design = self.term.evaluate(torch.tensor(prediction)).numpy()
        self.posterior = maximise_evidence([self.term], Statistics.compute(design, y, weights), 5)
        self.mean_slope = self.posterior.predict(design).std() / (prediction.std() + 1e-9) + 1e-9

    def evaluate(self, points: np.ndarray, order: int = 0) -> np.ndarray:
        """The link or its derivative `(N, 1)` at points `(N,)`. It is constant beyond its ends."""
        basis = self.term.basis
        design = (basis.factor(0, torch.tensor(points), order) @ basis.transform[0]).numpy()
        return design @ self.posterior.coefficients if order else self.posterior.predict(design)

    def linearise(self, prediction: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The targets and relative weights of a Gauss–Newton step for `y = link(prediction)`.

        The noise variance is taken to be proportional to the slope of the link. That is between
        constant noise in y and constant noise in the transformed y, and is unbiased under both.
        """
        points = prediction[:, 0].clip(*self.ends)
        slopes = np.maximum(self.evaluate(points, 1), MIN_SLOPE * self.mean_slope)
        return points[:, None] + (y - self.evaluate(points)) / slopes, slopes[:, 0]
