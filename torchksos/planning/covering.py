"""The lattices of one star of a constraint, and their rows in a program."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add

import torch
from torch import Tensor

from torchksos.errors import TooLargeError, UnsupportedError
from torchksos.features.basis import MaternPieces
from torchksos.planning.axes import Axis, build_axis
from torchksos.planning.lattice import Lattice
from torchksos.planning.margins import Bound, compute_row_sizes
from torchksos.planning.parts import Part, Star
from torchksos.planning.tightness import find_tight_points
from torchksos.programs.forms import Form, Values
from torchksos.tensors import take

#: The default degree and cells per length: with one varying input, and with several by whether the
#: kernel is separable, and their number.
ONE_INPUT_RESOLUTION = (8, 3.0)
SEPARABLE_RESOLUTION = (8, 2.0)
GENERAL_RESOLUTION = {2: (6, 2.0), 3: (4, 2.5)}
#: By the number of inputs: the cells per length below a degree, and that degree.
LOW_DEGREE_CELLS, MIN_HIGH_DEGREE = {1: 8.0, 2: 4.0, 3: 3.0}, {1: 6, 2: 4, 3: 4}
#: A covering of one input has at least this many cells.
MIN_CELL_COUNT = 8
#: The most cells of one input, and the most coefficients of a lattice of several.
MAX_CELL_COUNT, MAX_LATTICE_SIZE = 10_000, 4_000_000
#: The most kernel values in one evaluation of a lattice that is not separable.
MAX_KERNEL_VALUES = 3e8
#: The distances from a tight point, in cells, of the further vertices around it.
GRADING = (-1 / 2, -1 / 8, 1 / 8, 1 / 2)
#: The rounding allowance fades out within this share of a length from a tight point.
FADE_DISTANCE = 0.25


@dataclass(frozen=True)
class Resolution:
    """How a star is cut into cells.

    Attributes:
        degree: As `SOC` takes it, like `cells`.
        level: How often each cell is halved.
        thorough: Whether every point that could be tight counts, and cells shrink towards each.
    """

    degree: int | None = None
    cells: tuple[int, ...] | int | None = None
    level: int = 0
    thorough: bool = False


@dataclass(frozen=True, eq=False)
class Covering:
    """A star's lattices. The first spans the shared axes, and each other one adds its own.

    A row is the sum of one coefficient of each lattice, at the same index of the shared axes. Its
    index `(B, R, axes)` lists the shared axes, then each further lattice's own.
    """

    lattices: tuple[Lattice, ...]

    @property
    def part(self) -> Part:
        return self.lattices[0].part

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        shared = self.lattices[0].axes
        return shared + tuple(a for own in self.lattices[1:] for a in own.axes[len(shared) :])

    @property
    def degree(self) -> int | None:
        return next((axis.degree for axis in self.axes if axis.degree is not None), None)

    @property
    def input_count(self) -> int:
        """The most inputs that vary in one lattice."""
        return max(len(lattice.part.varying_inputs) for lattice in self.lattices)

    @cached_property
    def unit(self) -> Bound:
        """`(B, 1)` or a number: the size of the rows, or one if they read no feature."""
        sizes = (size for own in self.lattices for size in compute_row_sizes(own.part).values())
        total = reduce(add, sizes, 0.0)
        if isinstance(total, Tensor):
            return total.where(total > 1e-140, 1.0)
        return total if total > 1e-140 else 1.0

    def split_index(self, index: Tensor | None) -> Iterator[tuple[Lattice, Tensor | None]]:
        """Each lattice with its own columns of the rows' index."""
        shared = first = len(self.lattices[0].axes)
        for lattice in self.lattices:
            stop = first + len(lattice.axes) - shared
            if index is None or len(self.lattices) == 1:
                yield lattice, index
            else:
                yield lattice, torch.cat([index[..., :shared], index[..., first:stop]], -1)
            first = stop

    def build_rows(self, index: Tensor | None) -> tuple[Form, dict[range | None, Tensor]]:
        """The rows at `index`, or all those of a single lattice, and their margins `(B, R)`."""
        form: Form | None = None
        margins: dict[range | None, Tensor] = {}
        for lattice, own in self.split_index(index):
            rows = lattice.build_rows(own)
            form = rows if form is None else Form(form.offset, form.parts | rows.parts)
            margins |= lattice.gather_margins(own)
        assert form is not None
        return form, margins

    def compute_fade(self, index: Tensor | None, thorough: bool) -> Tensor | None:
        """At each row, a factor that falls from one to zero towards the tight points, if any."""
        fade = None
        for lattice, own in self.split_index(index):
            part, distances = lattice.part, []
            for position, axis in enumerate(lattice.axes):
                if (
                    axis.degree is None
                    or (tight := find_tight_points(part, axis.input, thorough)) is None
                ):
                    continue
                own = lattice.list_indices() if own is None else own
                x = take(axis.compute_nodes(), own[..., position]).unsqueeze(-1)
                length = part.problem.space.lengths(part.problem.domain, part.summands)[axis.input]
                distances.append((x - tight.unsqueeze(1)).abs().amin(-1) / length)
            for distance in distances:
                factor = (distance.detach() / FADE_DISTANCE).clamp_max(1) ** 3
                fade = factor if fade is None else fade.minimum(factor)
        return fade

    def compute_lower_bounds(self, values: Values, norms: Values) -> tuple[Tensor, list[Tensor]]:
        """The least row at each shared index `(B, *shape)`, and each lattice's bounds."""
        bounds = [
            lattice.compute_lower_bounds(lattice.compute_coefficients(values), norms)
            for lattice in self.lattices
        ]
        shared = bounds[0].ndim
        return reduce(
            torch.add, (own.flatten(shared).amin(-1) for own in bounds[1:]), bounds[0]
        ), bounds

    def complete_index(self, flat: Tensor, bounds: list[Tensor]) -> Tensor:
        """The index of the least row at each flat index `(B, R)` of the shared axes."""
        shape = self.lattices[0].shape
        columns = _unravel(flat, shape)
        for lattice, own in zip(self.lattices[1:], bounds[1:]):
            lowest = take(own.reshape(len(own), math.prod(shape), -1), flat).argmin(-1)
            columns += _unravel(lowest, lattice.shape[len(shape) :])
        return torch.stack(columns, -1)

    def is_affordable(self, growth: int = 1) -> bool:
        """Whether the lattices stay within the limits with `growth` times the cells per axis."""
        for lattice in self.lattices:
            part, count = lattice.part, len(lattice.part.varying_inputs)
            size = math.prod(lattice.shape) * growth**count * len(part.entries)
            limit = MAX_LATTICE_SIZE if part.is_separable else MAX_KERNEL_VALUES / part.rank
            cell_count = max(axis.cell_count for axis in lattice.axes) * growth
            if size > min(limit, MAX_LATTICE_SIZE) or cell_count > MAX_CELL_COUNT:
                return False
        return True


def _unravel(flat: Tensor, shape: tuple[int, ...]) -> list[Tensor]:
    columns = []
    for count in shape[:0:-1]:
        columns.append(flat % count)
        flat = flat // count
    return [flat, *reversed(columns)]


def build_covering(star: Star, resolution: Resolution, relaxed: bool = False) -> Covering:
    """Uniform cells, sized by the kernel's lengths unless their number is given."""
    degree, density = _select_degree(star, resolution.degree)
    first, branches = star[0], star[1:]
    shared = tuple(_cut_input(star, j, degree, density, resolution) for j in first.inputs)
    lattices = [Lattice(first, shared, relaxed)]
    for part in branches:
        inputs = part.inputs[len(shared) :]
        own = tuple(_cut_input((part,), j, degree, density, resolution) for j in inputs)
        lattices.append(Lattice(part, shared + own, relaxed))
    covering = Covering(tuple(lattices))
    if not covering.is_affordable():
        if resolution.thorough:
            return build_covering(star, replace(resolution, thorough=False), relaxed)
        count = max(math.prod(axis.cell_count for axis in own.axes) for own in lattices)
        raise TooLargeError(
            f"Covering {first.name} takes {count:,} cells, which is past the limit. Widen the "
            "bandwidth, ask for fewer cells, or use an Additive kernel, Sampled or KSoS."
        )
    return covering


def _select_degree(star: Star, given: int | None) -> tuple[int, float]:
    """The degree, and the cells per length that suit it."""
    highest = min(part.compute_max_degree() for part in star)
    if given is not None and given > highest:
        raise UnsupportedError(
            f"SOC(degree={given}) needs a smoother kernel for {star[0].name}: this one allows "
            f"degree {int(highest)}."
        )
    widest = max(star, key=lambda part: len(part.varying_inputs))
    count = max(1, len(widest.varying_inputs))
    degree, density = ONE_INPUT_RESOLUTION
    if count > 1:
        degree, density = SEPARABLE_RESOLUTION if widest.is_separable else GENERAL_RESOLUTION[count]
    useful = (basis.useful_degree for part in star for basis in part.bases)
    degree = int(min(degree, highest, *useful)) if given is None else given
    return degree, density if degree >= MIN_HIGH_DEGREE[count] else LOW_DEGREE_CELLS[count]


def _cut_input(
    parts: Star, input: int, degree: int, density: float, resolution: Resolution
) -> Axis:
    widest = max(parts, key=lambda part: len(part.varying_inputs))
    problem, region, cells = widest.problem, widest.region, resolution.cells
    low, high = region.low[input], region.high[input]
    if not any(input in part.varying_inputs for part in parts):
        levels = max(part.get_level_count(input) or 0 for part in parts)
        return Axis(input, 0.0 if levels else low, high, None, levels or 1, problem.device)
    count = len(widest.varying_inputs)
    if isinstance(cells, tuple):
        width = (high - low) / cells[input]
    elif cells is not None:
        width = (high - low) / math.ceil(cells ** (1 / count) - 1e-9)
    else:
        summands = [index for part in parts for index in part.summands]
        width = problem.space.lengths(problem.domain, summands)[input] / density
        width = min(width, problem.domain.widths[input] / MIN_CELL_COUNT) if count == 1 else width
    knots = [kinks for part in parts for kinks in part.list_kinks(input)]
    if (tight := find_tight_points(widest, input, resolution.thorough)) is not None:
        knots.append(tight)
        if cells is None and (resolution.thorough or count == 1):
            knots += [tight + share * width for share in GRADING]
    if knots and (high - low) / width > MAX_CELL_COUNT:
        knots = []  # The covering is refused, so its edges need not be placed.
    level = resolution.level
    if any(isinstance(basis, MaternPieces) for part in parts for basis in part.bases):
        # The cells between its samples are short already, so a level halves only the longest.
        width, level = width / 2**level, 0
    return build_axis(input, (low, high), degree, width, level, knots, problem.device)
