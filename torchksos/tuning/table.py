"""Choosing a layer's kernel and ridge for a table by the evidence."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchksos.constraints.labels import resolve_labels
from torchksos.domains.box import Box
from torchksos.errors import TooLargeError, UnsupportedError
from torchksos.kernels.table import TableKernel
from torchksos.layers.preparation import build_conditions, validate_domain_size
from torchksos.layers.regression import ShapeConstrainedRegression
from torchksos.objectives.dataset import Dataset
from torchksos.objectives.likelihoods import Likelihood
from torchksos.objectives.losses import Squared
from torchksos.parameters import Positive
from torchksos.tables import ColumnSchema, read_numbers
from torchksos.tensors import eager
from torchksos.tuning.evidence import Posterior, Statistics, maximise_evidence
from torchksos.tuning.interactions import MIN_SAMPLES, Group, Structure
from torchksos.tuning.link import Smoother
from torchksos.tuning.responses import Response
from torchksos.tuning.table_search import TableSearch, build_design
from torchksos.tuning.terms import Column, build_category_column, build_number_column

#: The most samples whose evidence is maximised. The prior does not depend on their number.
MAX_EVIDENCE_SAMPLES = 20_000
#: The most inputs, and the most levels of a category.
MAX_INPUTS, MAX_LEVELS = 500, 256
#: The cells of a spline: usually, for a loss solved by interior points, under a mixed derivative.
CELL_COUNT, HINGE_CELL_COUNT, MIXED_CELL_COUNT = 28, 10, 8
#: The features of all splines together, and how many more features than cells a spline has.
FEATURE_BUDGET, EXTRA_FEATURE_COUNT = 450, 4
#: The fewest cells of a spline, and the most inputs that get splines and not lines.
MIN_CELL_COUNT, MAX_SPLINE_INPUTS = 3, 150

type Interactions = Literal["auto"] | Iterable[Sequence[Any]] | None


@dataclass(frozen=True)
class TableTuning:
    """What `tune_table` found, for the fit without constraints.

    Attributes:
        groups: The inputs of each term.
        degrees_of_freedom: Each term's share of the trace of the hat matrix.
        sample_count: On how many samples the evidence was maximised.
    """

    groups: tuple[Group, ...]
    degrees_of_freedom: tuple[float, ...]
    sample_count: int


@eager
def tune_table(
    layer: ShapeConstrainedRegression,
    x: Any,
    y: Any,
    weights: Any = None,
    *,
    offset: Any = None,
    interactions: Interactions = "auto",
    level_counts: Mapping[Any, int] | None = None,
    seed: int = 0,
) -> TableTuning:
    """Give the layer a `TableKernel`, a ridge and a domain for these samples, by the evidence.

    Each input gets a term of several bandwidths, and pairs of inputs get one where the evidence
    supports it. No constrained program is solved: call the layer afterwards.

    Args:
        layer: Its constraints and its loss are read. A domain that it has is kept.
        x: `(N, d)`, as the layer takes it, like `y`, `weights` and `offset`. It is not a batch.
        y: The targets.
        weights: One per sample.
        offset: What the layer will add to its function, per sample.
        interactions: `"auto"` searches for pairs; or the groups of two or three columns; or None.
        level_counts: `{column: K}` for each unordered category, coded from 0 to K - 1.
        seed: It decides the subsample, when there are over 20,000 samples.

    Example:
        >>> import torchksos as ks
        >>> x = torch.rand(300, 3)
        >>> y = x[:, 0] * x[:, 1] + 0.05 * torch.randn(300)
        >>> layer = ks.ShapeConstrainedRegression([ks.Increasing(0)])
        >>> (0, 1) in ks.tune_table(layer, x, y).groups
        True
        >>> layer(x, y).certify().holds
        True
    """
    if not isinstance(layer, ShapeConstrainedRegression):
        raise TypeError(
            f"tune_table takes a ShapeConstrainedRegression, not {type(layer).__name__}."
        )
    if not layer.intercept or layer.components or layer.warp is not None:
        raise UnsupportedError(
            "tune_table needs a layer with intercept=True, since its terms are centred, and "
            "without components= or warp=."
        )
    dataset = Dataset.read(x, y, weights, None, layer.outputs)
    if any(dataset.batch_shapes()) or (
        dataset.weights is not None and dataset.weights.shape[1] > 1
    ):
        raise UnsupportedError(
            "tune_table takes one table with one weight per sample, not a batch."
        )
    schema = dataset.schema or ColumnSchema.for_numbers(dataset.x.shape[1])
    counted = dataset.counted()
    x, y, weights, offset = (
        None if tensor is None else tensor.detach().cpu()[... if counted is None else counted.cpu()]
        for tensor in (
            dataset.x,
            dataset.y,
            None if dataset.weights is None else dataset.weights[:, 0],
            None
            if offset is None
            else read_numbers(offset, "offset").expand(len(dataset.x))[:, None],
        )
    )
    level_counts = {schema.get_index(key): count for key, count in (level_counts or {}).items()}
    options = TableOptions(schema, interactions, level_counts, seed)
    return configure_layer(layer, x, y, weights, offset, options)[0]


@dataclass(frozen=True)
class TableOptions:
    """The arguments of `tune_table`, and those that only the estimators set.

    Attributes:
        allows_link: Whether the caller can apply an increasing link to the layer's function.
        report: Called with the name of each stage.
    """

    schema: ColumnSchema
    interactions: Interactions
    level_counts: Mapping[int, int]
    seed: int
    allows_link: bool = False
    max_cell_count: int = CELL_COUNT
    report: Callable[[str], None] = lambda stage: None

    def resolve_groups(self) -> list[Group]:
        if isinstance(self.interactions, str):
            if self.interactions == "auto":
                return []
        elif all(np.shape(group) in ((2,), (3,)) for group in self.interactions or ()):
            groups = [sorted(set(map(self.schema.get_index, g))) for g in self.interactions or ()]
            if all(len(group) > 1 for group in groups):
                return list(map(tuple, groups))
        raise ValueError(
            "interactions must be 'auto', None or a list of groups of two or three columns, not "
            f"{self.interactions!r}."
        )


def analyse_constraints(layer: ShapeConstrainedRegression, schema: ColumnSchema) -> Structure:
    shapes = resolve_labels([*layer.constraints, *layer.loss.constraints()], schema)
    signature = layer._signature(len(schema.kinds), layer.ridge.theta.device)
    return Structure.analyse(build_conditions(shapes, signature), len(schema.kinds))


@torch.no_grad()
def configure_layer(
    layer: ShapeConstrainedRegression,
    x: Tensor,
    y: Tensor,
    weights: Tensor | None,
    offset: Tensor | None,
    options: TableOptions,
) -> tuple[TableTuning, tuple[Tensor, Tensor] | None]:
    """`tune_table` for samples of positive weight on the CPU, with y `(N, Q)`.

    Returns:
        Its record, and the targets and weights `(N,)` to fit in place of y if a link was chosen.
    """
    sample_count, input_count = x.shape
    if input_count > MAX_INPUTS:
        raise TooLargeError(
            f"The table model takes at most {MAX_INPUTS} inputs, not {input_count}: select columns."
        )
    structure = analyse_constraints(layer, options.schema)
    groups = list(dict.fromkeys([*options.resolve_groups(), *sorted(structure.required_groups)]))
    domain = (layer.domain or layer.default_domain(x, (), options.schema)).expand(input_count)
    validate_domain_size(domain)
    low, high = list(domain.low), list(domain.high)
    for index, level_count in options.level_counts.items():
        low[index], high[index] = 0.0, level_count - 1.0
    domain = Box.from_floats(low, high)

    subsample: Any = slice(None)
    if sample_count > MAX_EVIDENCE_SAMPLES:
        generator = np.random.default_rng(options.seed)
        subsample = generator.choice(sample_count, MAX_EVIDENCE_SAMPLES, replace=False)
    relative = np.ones(sample_count) if weights is None else (weights / weights.mean()).numpy()
    share = relative[subsample].mean()
    response = Response(
        layer.loss,
        y[subsample].numpy(),
        relative[subsample] / share,
        0.0 if offset is None else offset[subsample].double().numpy(),
        1.0 if weights is None else float(weights[subsample].mean()),
    )
    is_smooth = isinstance(layer.loss, Squared | Likelihood)
    cell_count = min(options.max_cell_count, CELL_COUNT if is_smooth else HINGE_CELL_COUNT)
    columns, span = _build_columns(x, subsample, domain, structure, cell_count, options)
    screens_pairs = isinstance(options.interactions, str)
    search = TableSearch(x[subsample], columns, structure, groups, screens_pairs, options.report)
    additive = search.fit_main_effects(response)
    model, link, working = search.add_interactions(additive, response), None, None

    can_link = response.is_quadratic and structure.is_monotone and y.shape[1] == 1
    is_informative = input_count > 1 and sample_count >= MIN_SAMPLES and np.ptp(response.y) > 0
    if options.allows_link and screens_pairs and can_link and is_informative:
        link = search.find_link(additive, model, response)
    posterior = model.posterior
    if link is not None:
        model, smoother = link
        targets, slopes = _linearise_link(model.posterior, smoother, x, y.numpy() / response.scale)
        relative = relative * slopes / np.mean(relative * slopes)
        statistics = Statistics.compute(model.design, targets[subsample], relative[subsample])
        posterior = maximise_evidence(model.posterior.terms, statistics, 5, model.posterior)
        working, share = (torch.tensor(targets[:, 0]), torch.tensor(relative)), 1.0

    bases, variances = zip(
        *(t.absorb_prior(posterior.prior[s]) for t, s in zip(posterior.terms, posterior.slices))
    )
    groups, device = [term.inputs for term in posterior.terms], layer.ridge.theta.device
    shares = [variance / sum(variances) for variance in variances]
    layer.kernel = TableKernel(bases, groups, shares, span).to(device)
    layer.domain = domain
    ridge, noise = torch.tensor(
        [
            posterior.noise * share / (sample_count * sum(variances)),
            posterior.noise**0.5 * response.scale.mean(),
        ],
        dtype=torch.float64,
    )
    ridge = ridge if is_smooth else layer.loss.ridge(ridge, noise)
    layer.ridge = Positive("ridge", float(ridge), learn=layer.ridge.learn).to(device)
    degrees_of_freedom = tuple(posterior.compute_degrees_of_freedom())
    return TableTuning(tuple(groups), degrees_of_freedom, len(search.x)), working


def _build_columns(
    x: Tensor,
    subsample: Any,
    domain: Box,
    structure: Structure,
    cell_count: int,
    options: TableOptions,
) -> tuple[list[Column], Box]:
    """Each input's terms, and the box around the domain and the samples that they span."""
    span = Box.around(torch.stack([x.amin(0), x.amax(0), domain.lower, domain.upper]))
    affordable = max(MIN_CELL_COUNT, FEATURE_BUDGET // x.shape[1] - EXTRA_FEATURE_COUNT)
    cell_count = min(cell_count, affordable) if x.shape[1] <= MAX_SPLINE_INPUTS else 1
    columns, mixed_inputs = [], set().union(*structure.mixed_groups)
    for index, values in enumerate(x[subsample].numpy().T):
        low, high, order = span.low[index], span.high[index], structure.orders[index]
        subject = options.schema.describe_column(index, "x")
        if (level_count := options.level_counts.get(index)) is None:
            own_count = min(cell_count, MIXED_CELL_COUNT) if index in mixed_inputs else cell_count
            ends = (low, high if high > low else low + span.widths[index])
            columns.append(build_number_column(values, index, ends, own_count, order))
        elif order:
            raise ValueError(
                f"{subject} is an unordered category, along which no constraint can take a "
                "derivative. Make it an ordered category or a number."
            )
        elif level_count > MAX_LEVELS or low < 0 or high >= level_count or x[:, index].frac().any():
            raise ValueError(
                f"{subject} must hold integer codes from 0 to {level_count - 1}, with at most "
                f"{MAX_LEVELS} levels."
            )
        else:
            columns.append(build_category_column(values, index, level_count))
    return columns, span


def _linearise_link(
    posterior: Posterior, smoother: Smoother, x: Tensor, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The link's working targets `(N, 1)` and weights `(N,)` of all samples, in chunks."""
    chunk_count = math.ceil(len(x) / 4096)
    targets, weights = zip(
        *(
            smoother.linearise(posterior.predict(build_design(posterior.terms, points)), values)
            for points, values in zip(x.tensor_split(chunk_count), np.array_split(y, chunk_count))
        )
    )
    return np.concatenate(targets), np.concatenate(weights)
