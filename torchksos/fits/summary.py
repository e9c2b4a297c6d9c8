"""What a solve reports besides the fitted functions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchksos.driver import PlanSettings
from torchksos.errors import Error
from torchksos.features.warp import Warp
from torchksos.fits.squares import InequalitySquares
from torchksos.solvers import Status


@dataclass(frozen=True)
class Adaptation:
    """A factor on each input's default bandwidth (None for ones), and a warp of the inputs."""

    factors: tuple[float, ...] | None = None
    warp: Warp | None = None


@dataclass(frozen=True)
class Plan:
    """A fit's discrete choices. Passed as `plan=` to the same layer, they are kept as they are.

    Attributes:
        centres: Per summand of the kernel; None where they follow the data.
        settings: The method's choices; None to choose them afresh.
        adaptation: The bandwidths and the warp that the evidence chose.
    """

    centres: tuple[Tensor | None, ...]
    settings: PlanSettings | None
    adaptation: Adaptation = Adaptation()


@dataclass
class DeferredBound:
    """`compute(source)`, a lower bound `(B,)` of the objective that takes a solve.

    It is computed at most once. The source, which may hold the targets, is then released.
    """

    compute: Callable[[Any], Tensor]
    source: Any

    def __call__(self) -> Tensor:
        source = self.source
        if not isinstance(source, Tensor):
            with torch.inference_mode(False), torch.no_grad():
                source = self.source = self.compute(source)
        return source


@dataclass(frozen=True)
class Summary:
    """The results of B problems. Tensors are `(B,)` and in the user's units.

    Attributes:
        errors: By the index of the problem.
        scale: `(B, Q)` or `(B, 1)`, the size of the data.
        lower_bound: The optimum of a relaxation of the constraints.
        bound_index: The entries of a deferred `lower_bound` that belong to these problems; None
            for all.
    """

    status: Status
    plan: Plan
    ok: Tensor
    errors: dict[int, Error]
    scale: Tensor
    objective: Tensor
    norm: Tensor
    ridge: Tensor
    squares: list[InequalitySquares]
    lower_bound: Tensor | DeferredBound
    bound_index: Tensor | None = None

    def compute_lower_bound(self) -> Tensor:
        bound = self.lower_bound if isinstance(self.lower_bound, Tensor) else self.lower_bound()
        return bound if self.bound_index is None else bound[self.bound_index]

    def select(self, index: Tensor) -> "Summary":
        """The summary of the problems `index`, a vector."""
        indices = index.tolist() if self.errors else []
        return replace(
            self,
            ok=self.ok[index],
            errors={new: self.errors[old] for new, old in enumerate(indices) if old in self.errors},
            scale=self.scale[index],
            objective=self.objective[index],
            norm=self.norm[index],
            ridge=self.ridge[index],
            squares=[function.select(index) for function in self.squares],
            bound_index=index if self.bound_index is None else self.bound_index[index],
        )
