"""Reading a fitted estimator term by term."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from torchksos.fits.certificate import Certificate
from torchksos.fits.fit import Fit
from torchksos.layers.preparation import build_conditions
from torchksos.tuning.table import TableTuning

if TYPE_CHECKING:
    from torchksos.sklearn.base import TableEstimator

#: The most training samples on which the terms' variances are measured.
MAX_IMPORTANCE_SAMPLES = 4000


@dataclass(frozen=True)
class TermSummary:
    """One term of a model.

    Attributes:
        columns: The names of its inputs.
        degrees_of_freedom: Those of the fit without constraints; NaN for a kernel of your own.
        importance: Its variance on the training samples, as a share of the sum over all terms.
        constraints: The name and the status of each constraint that reads the term.
    """

    columns: tuple[str, ...]
    degrees_of_freedom: float
    importance: float
    constraints: tuple[tuple[str, str], ...]


@dataclass(frozen=True, repr=False)
class ModelSummary:
    """The result of an estimator's `summary()`, with the most important term first."""

    terms: tuple[TermSummary, ...]
    certificate: Certificate
    has_link: bool

    def __repr__(self) -> str:
        rows = [("term", "dof", "importance", "constraints")]
        for term in self.terms:
            dof = "" if math.isnan(term.degrees_of_freedom) else f"{term.degrees_of_freedom:.1f}"
            statuses = "; ".join(f"{name}: {status}" for name, status in term.constraints)
            rows.append((" × ".join(term.columns), dof, f"{term.importance:.1%}", statuses))
        width = max(len(row[0]) for row in rows)
        lines = [f"{a:{width}}  {b:>5}  {c:>10}  {d}".rstrip() for a, b, c, d in rows]
        if self.has_link:
            lines.append("The prediction is an increasing function of the sum of the terms.")
        if len(self.certificate):
            lines.append(
                f"{'Every' if self.certificate.holds else 'Not every'} constraint is proved."
            )
        return "\n".join(lines)


@torch.no_grad()
def compute_importances(fit: Fit, x: Tensor, weights: Tensor | None) -> tuple[float, ...]:
    """Each term's share of the sum of the terms' variances on the samples x `(N, d)`."""
    predictor, stride = fit._function.predictor, math.ceil(len(x) / MAX_IMPORTANCE_SAMPLES)
    x, variances = x[None, ::stride].to(fit.ok.device), []
    weights = None if weights is None else weights[::stride].to(x.device)
    blocks = predictor.coefficients[0].split(predictor.sizes)
    for basis, group, block in zip(predictor.bases, predictor.groups, blocks):
        values = basis.sections(x[..., group], (0,) * len(group), 0)[0] @ block
        variances.append(
            float(torch.atleast_2d(values.T.cov(correction=0, aweights=weights)).trace())
        )
    return tuple(variance / (sum(variances) or 1) for variance in variances)


def summarise_model(estimator: "TableEstimator") -> ModelSummary:
    layer, names, certificate = (
        estimator.layer_,
        estimator.encoder_.input_names,
        estimator.certify(),
    )
    groups, tuning = estimator.fit_._function.predictor.groups, estimator.tuning_
    shapes = [*layer.constraints, *layer.loss.constraints()]
    # Per constraint, the inputs of each derivative that it takes.
    derivatives: list[set[frozenset[int]]] = [set() for _ in shapes]
    for condition in build_conditions(shapes, layer._signature(len(names), torch.device("cpu"))):
        orders = (term.order for term in condition.terms if term.order is not None)
        derivatives[condition.constraint_index] |= {
            frozenset(j for j, n in enumerate(o) if n) for o in orders
        }
    labels = [
        f"{type(shape).__name__}({', '.join(names[j] for j in sorted(set().union(*own)))})"
        for shape, own in zip(shapes, derivatives)
    ]
    unknown = [math.nan] * len(groups)
    freedom = tuning.degrees_of_freedom if isinstance(tuning, TableTuning) else unknown
    terms = [
        TermSummary(
            tuple(names[j] for j in group),
            degrees_of_freedom,
            importance,
            tuple(
                (label, report.status)
                for label, report, own in zip(labels, certificate.reports, derivatives)
                if any(inputs <= set(group) for inputs in own)
            ),
        )
        for group, degrees_of_freedom, importance in zip(
            groups, freedom, estimator.importances_ or unknown
        )
    ]
    terms.sort(key=lambda term: -term.importance)
    return ModelSummary(tuple(terms), certificate, estimator.link_ is not None)
