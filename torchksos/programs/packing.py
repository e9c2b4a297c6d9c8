"""Laying forms out as the rows of a block."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchksos.programs.conic import AffineMap
from torchksos.programs.forms import Form
from torchksos.tensors import cat_problems

#: One more block slows a Newton step as much as this many multiplications do.
BLOCK_WORK = 1e7
#: Dense rows are preferred up to this multiple of the grouped ones' work, plus this much.
DENSE_WORK_RATIO, DENSE_WORK_ALLOWANCE = 1.5, 2e5


@dataclass(eq=False)
class Segment:
    """The rows that one call added to a program.

    Attributes:
        constraint_index: The constraint that they enforce.
        parameters: Those of a sum of squares.
        shift: `(B, m)`, added to their offset, in units of the data's scale.
        degree: If they are Bernstein coefficients of a smooth piecewise polynomial, its degree.
        block: The index of their block, once the program is assembled.
        group: Their group in that block.
        first: Their first row in that group.
    """

    form: Form
    length: int
    constraint_index: int = -1
    parameters: tuple[Tensor, ...] = ()
    shift: Tensor | None = None
    degree: int | None = None
    block: int = 0
    group: int = 0
    first: int = 0

    def extract(self, values: Tensor) -> Tensor:
        """Its part `(B, m)` of a tensor `(B, K, m)` of the block."""
        return values[:, self.group, self.first : self.first + self.length]


def pack_segments(
    segments: list[Segment], variable_count: int, filler: Tensor
) -> list[tuple[AffineMap, list[Segment]]]:
    """The segments as one dense map, or in groups by their columns, whichever is less work.

    The groups of one block are brought to one size with copies of `filler`, a point inside the
    cone. Where that would waste much work, groups of each width get a block of their own.
    """
    grouped: dict[tuple[range, ...], list[Segment]] = {}
    for segment in segments:
        grouped.setdefault(_list_spans(segment), []).append(segment)
    groups = list(grouped.values())
    ordered = sorted(groups, key=_count_columns)
    by_width = [list(alike) for _, alike in itertools.groupby(ordered, _count_columns)]

    def estimate_total_work(blocks: list[list[list[Segment]]]) -> float:
        return sum(map(_estimate_work, blocks)) + BLOCK_WORK * (len(blocks) - 1)

    blocks = min([groups], by_width, key=estimate_total_work)
    dense_work = sum(segment.length for segment in segments) * variable_count**2
    if dense_work <= DENSE_WORK_RATIO * estimate_total_work(blocks) + DENSE_WORK_ALLOWANCE:
        return [(pack_dense(segments, variable_count), segments)]
    return [(pack_groups(block, filler), list(itertools.chain(*block))) for block in blocks]


def _count_columns(group: list[Segment]) -> int:
    return sum(map(len, _list_spans(group[0])))


def _estimate_work(groups: list[list[Segment]]) -> int:
    """The multiplications of a Newton step, once the groups have one size."""
    length = max(sum(segment.length for segment in group) for group in groups)
    return len(groups) * length * max(map(_count_columns, groups)) ** 2


def pack_dense(segments: Sequence[Segment], variable_count: int) -> AffineMap:
    matrix, offset = _stack(segments, [range(variable_count)], 0)
    return AffineMap(matrix.unsqueeze(1), offset.unsqueeze(1))


def pack_groups(groups: Sequence[Sequence[Segment]], filler: Tensor) -> AffineMap:
    spans = [_list_spans(group[0]) or (range(1),) for group in groups]
    stacks = [_stack(group, spans[index], index) for index, group in enumerate(groups)]
    length = max(matrix.shape[1] for matrix, _ in stacks)
    width = max(matrix.shape[2] for matrix, _ in stacks)
    matrices, offsets, columns = [], [], []
    for (matrix, offset), read in zip(stacks, spans):
        rows, unused = length - matrix.shape[1], width - matrix.shape[2]
        matrices.append(
            (pad(matrix, (0, unused, 0, rows)) if rows or unused else matrix).unsqueeze(1)
        )
        padding = [filler.repeat(1, rows // len(filler))] if rows else []
        offsets.append(cat_problems([offset, *padding], 1).unsqueeze(1))
        columns.append([column for span in read for column in span] + [read[0].start] * unused)
    index = torch.tensor(columns, device=filler.device)
    return AffineMap(cat_problems(matrices, 1), cat_problems(offsets, 1), index)


def _list_spans(segment: Segment) -> tuple[range, ...]:
    return tuple(sorted(segment.form.parts, key=lambda span: span.start))


def _stack(
    segments: Sequence[Segment], columns: Sequence[range], group: int
) -> tuple[Tensor, Tensor]:
    """The segments' rows over these columns, with zeros where a segment reads none."""
    matrices, offsets, first = [], [], 0
    for segment in segments:
        form, length, spans, parts = segment.form, segment.length, _list_spans(segment), []
        for outer in columns:
            start = outer.start
            for span in [*(s for s in spans if s.start in outer), range(outer.stop, outer.stop)]:
                if span.start > start:
                    parts.append(form.offset.new_zeros(1, length, span.start - start))
                if span:
                    parts.append(_expand_rows(form.parts[span], length))
                start = span.stop
        matrices.append(cat_problems(parts, 2))
        offsets.append(_expand_rows(form.offset, length))
        segment.group, segment.first, first = group, first, first + length
    return cat_problems(matrices, 1), cat_problems(offsets, 1)


def _expand_rows(tensor: Tensor, length: int) -> Tensor:
    return tensor if tensor.shape[1] == length else tensor.expand(-1, length, *tensor.shape[2:])
