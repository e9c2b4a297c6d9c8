"""Splitting a constraint into parts of few inputs, each of which gets a lattice of its own."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from torchksos.constraints.conditions import AffineConstraint, Expression
from torchksos.domains.box import Box
from torchksos.errors import TooLargeError, UnsupportedError
from torchksos.features.basis import Basis
from torchksos.objectives.problem import Problem
from torchksos.programs.forms import (
    MatrixCone,
    compute_entry_scales,
    get_matrix_cone,
    list_read_summands,
    reads_intercept,
)

#: The most inputs that one lattice spans.
MAX_COVERED_INPUTS = 3


@dataclass(frozen=True, eq=False)
class Part:
    """The summands of a constraint that depend on `inputs` alone.

    The constraint holds if its parts' lower bounds and its constants add up to at least zero.

    Attributes:
        entries: The matrix's upper triangle, less the rows that these summands leave empty.
        region: The constraint's box, in all inputs.
        has_constants: Whether the part carries the constraint's offset and intercepts.
    """

    problem: Problem
    constraint: AffineConstraint
    entries: tuple[Expression, ...]
    summands: tuple[int, ...]
    inputs: tuple[int, ...]
    region: Box
    has_constants: bool

    @property
    def name(self) -> str:
        return self.problem.names[self.constraint.constraint_index]

    @property
    def bases(self) -> list[Basis]:
        return [self.problem.space.summands[index].basis for index in self.summands]

    @property
    def rank(self) -> int:
        """The number of its features, counting the intercept."""
        return sum(basis.transform.shape[-1] for basis in self.bases) + 1

    @property
    def size(self) -> int:
        return math.isqrt(2 * len(self.entries))

    @property
    def cone(self) -> MatrixCone:
        return get_matrix_cone(self.size, self.problem.device)

    @cached_property
    def scales(self) -> list[float]:
        return compute_entry_scales(self.problem, self.entries)

    @cached_property
    def varying_inputs(self) -> tuple[int, ...]:
        """The inputs along which the part is a function on an interval."""
        if not (self.summands or self.constraint.varying):
            return ()
        wide = (j for j in self.inputs if self.region.high[j] > self.region.low[j])
        return tuple(j for j in wide if self.get_level_count(j) is None)

    @cached_property
    def is_separable(self) -> bool:
        """Whether tables along one input at a time give its values on a lattice."""
        products = all(basis.separable for basis in self.bases)
        return products and len(self.inputs) > 1 and not self.constraint.varying

    def _list_readers(self, input: int) -> list[tuple[Basis, int]]:
        """The bases that read the input, each with its own axis for it."""
        summands = (self.problem.space.summands[index] for index in self.summands)
        return [(s.basis, s.inputs.index(input)) for s in summands if input in s.inputs]

    def get_level_count(self, input: int) -> int | None:
        """The number of values of a discrete input."""
        counts = [basis.get_level_count(axis) for basis, axis in self._list_readers(input)]
        return next((count for count in counts if count is not None), None)

    def list_kinks(self, input: int) -> list[Tensor]:
        """The points `(B, K)` across which no polynomial bounds the part."""
        kinks = (basis.kinks(axis) for basis, axis in self._list_readers(input))
        return [points for points in kinks if points is not None]

    def compute_max_degree(self) -> float:
        """The highest degree whose interpolation error the kernel can bound."""
        space, highest = self.problem.space, math.inf
        for term in (term for entry in self.entries for term in entry.terms):
            for index, order in list_read_summands(space, term, self.summands):
                basis = space.summands[index].basis
                if basis.smoothness is None:
                    raise UnsupportedError(
                        f"{basis.name} declares no smoothness, which SOC and certify() need for "
                        f"{self.name}. Set it and write derivative_bound, or use "
                        "method=Sampled(...) or KSoS(...)."
                    )
                highest = min(highest, max(0, basis.bounded_order - sum(order) - 1))
        return highest


#: Parts that share their leading inputs, and are otherwise minimised independently.
type Star = tuple[Part, ...]


def split_constraint(problem: Problem, constraint: AffineConstraint) -> list[Star]:
    """The constraint's stars. If there are several, none of them has the constants."""
    space, name = problem.space, problem.names[constraint.constraint_index]
    region = constraint.get_region(problem.domain)
    if not isinstance(region, Box):
        raise UnsupportedError(
            f"SOC covers boxes only, so it cannot serve {name}. Use method=KSoS(...) or "
            "Sampled(...)."
        )
    everything = range(len(space.summands))
    read = {i for term in constraint.terms for i, _ in list_read_summands(space, term, everything)}
    groups = {space.summands[index].inputs for index in read} or {(0,)}
    if constraint.varying:
        groups = {tuple(range(region.inputs))}
    layouts = _arrange_stars(groups, constraint.size == 1)
    constants = any(reads_intercept(space, term) for term in constraint.terms) or any(
        not isinstance(entry.offset, float) or entry.offset for entry in constraint.entries
    )
    if constraint.size > 1 and constants and len(layouts) > 1:
        raise UnsupportedError(f"SOC cannot split {name} over the groups of an Additive kernel.")
    unassigned, stars = sorted(read), []
    for layout in layouts:
        parts: list[Part] = []
        for inputs in layout:
            own = tuple(i for i in unassigned if set(space.summands[i].inputs) <= set(inputs))
            unassigned = [index for index in unassigned if index not in own]
            entries = constraint.entries
            if constraint.size > 1 and not constants:
                entries = _drop_empty_rows(problem, constraint, own)
            has_constants = len(layouts) == 1 and not parts
            parts.append(Part(problem, constraint, entries, own, inputs, region, has_constants))
            _validate_input_count(parts[-1])
        stars.append(tuple(parts))
    return stars


def _arrange_stars(groups: set[tuple[int, ...]], scalar: bool) -> list[list[tuple[int, ...]]]:
    """Per star, its parts' inputs: first the shared ones alone, then each group that has them."""
    if len(groups) == 1:
        return [list(groups)]
    largest = sorted({g for g in groups if not any(set(g) < set(other) for other in groups)})
    components: list[list[tuple[int, ...]]] = []
    for group in largest:
        joined = [c for c in components if any(set(group) & set(other) for other in c)]
        components = [c for c in components if c not in joined] + [sum(joined, [group])]
    stars = []
    for component in sorted(map(sorted, components)):
        shared = tuple(sorted(set.intersection(*map(set, component))))
        if len(component) > 1 and shared and scalar:
            branches = [shared + tuple(j for j in group if j not in shared) for group in component]
            stars.append([shared, *branches])
        else:
            stars += [[group] for group in component]
    return stars


def _validate_input_count(part: Part) -> None:
    if len(part.varying_inputs) > MAX_COVERED_INPUTS:
        raise TooLargeError(
            f"{part.name} would need a covering of {len(part.varying_inputs)} inputs, and the "
            f"limit is {MAX_COVERED_INPUTS}. Use kernel=Additive(...) with groups of up to three "
            "inputs (and constant coefficients), or method=Sampled(...) or KSoS(...), which give "
            "no guarantee."
        )


def _drop_empty_rows(
    problem: Problem, constraint: AffineConstraint, summands: tuple[int, ...]
) -> tuple[Expression, ...]:
    pairs = list(itertools.combinations_with_replacement(range(constraint.size), 2))
    used = {
        side
        for pair, entry in zip(pairs, constraint.entries)
        if any(list_read_summands(problem.space, term, summands) for term in entry.terms)
        for side in pair
    }
    kept = tuple(entry for pair, entry in zip(pairs, constraint.entries) if set(pair) <= used)
    return kept or constraint.entries
