"""Which rows of a lattice of several inputs enter the program.

Few rows bind, so a large lattice is solved by adding those that fail until none does. The answer is
then that of the program with all rows.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, max_pool2d, max_pool3d

#: Up to this many multiplications in a Newton step, all rows enter the program.
MAX_DIRECT_WORK = 5e6
#: The fewest rows that a round adds.
MIN_BUDGET = 48
#: Where rounds are cheap, the most rows that one adds per feature.
BUDGET_SHARE = 0.5
#: The lowest row of each tile of this side is a candidate.
TILE_SIDE = 3
#: Wide tiles are this many times as numerous as the rows that a round adds.
TILES_PER_ROW = 4
#: How many slack rows a round adds and keeps, where rounds are cheap.
SPARE_COUNT = 32


def select_spread_rows(slack: Tensor, budget: int) -> Tensor:
    """Flat indices `(B, R)` of the lowest row in each of about `budget` tiles."""
    shape = [count for count in slack.shape[1:] if count > 1] or [1]
    side = math.ceil((math.prod(shape) / budget) ** (1 / len(shape)))
    return _find_tile_minima(slack, side)[1]


def select_lowest_rows(slack: Tensor, budget: int, spare_count: int, side: int) -> Tensor:
    """Flat indices `(B, R)` of up to `budget` failing rows and the next lowest, one per tile."""
    dimension = max(1, sum(count > 1 for count in slack.shape[1:]))
    wide_side = math.ceil((slack[0].numel() / (TILES_PER_ROW * budget)) ** (1 / dimension))
    # On a fine lattice the lowest rows are all neighbours, so half come from wide tiles.
    sides = [side, wide_side] if wide_side >= 2 * side > 2 else [side]
    selected = []
    for lowest, index in (_find_tile_minima(slack, own) for own in sides):
        count = (min(int((lowest < 0).sum(1).max()), budget) + spare_count) // len(sides)
        selected.append(index.gather(1, lowest.topk(min(count, index.shape[1]), largest=False)[1]))
    return torch.cat(selected, 1)


def _find_tile_minima(slack: Tensor, side: int) -> tuple[Tensor, Tensor]:
    shape = [count for count in slack.shape[1:] if count > 1] or [1]
    # Discrete inputs can add axes, which are pooled together.
    shape = shape if len(shape) <= 3 else [math.prod(shape[:-2]), *shape[-2:]]
    pool = (max_pool1d, max_pool2d, max_pool3d)[len(shape) - 1]
    tile = [min(side, count) for count in shape]
    highest, index = pool(-slack.reshape(-1, 1, *shape), tile, ceil_mode=True, return_indices=True)
    return -highest.flatten(1), index.flatten(1)


def select_retained_rows(slack: Tensor, duals: Tensor, spare_count: int) -> Tensor:
    """Positions `(B, K)` in the working set of its active rows and the next tightest."""
    active = duals > slack.abs()
    count = min(int(active.sum(1).max()) + spare_count, slack.shape[1])
    return slack.masked_fill(active, -torch.inf).topk(count, largest=False)[1]
