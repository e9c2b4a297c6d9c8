"""What `certify()` reports."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Report:
    """What is known of one constraint `g(x) ≥ 0`, in tensors of the batch's shape.

    For a matrix, g is its least eigenvalue with inputs in bandwidths; for an equality, minus the
    size of its residual.

    Attributes:
        lower_bound: A proved lower bound of g on its region, rounding included.
        worst_value: The least value of g that was found.
        worst_point: Where it was found, `(..., d)`.
        proved: Whether the lower bound is above the tolerance, 1e-9 of the data's scale.
        violated: Whether the worst value is below it.
    """

    name: str
    lower_bound: Tensor
    worst_value: Tensor
    worst_point: Tensor
    proved: Tensor
    violated: Tensor

    @property
    def status(self) -> Any:
        """`"proved"`, `"violated"` or `"undecided"`; for a batch, nested lists of them."""
        verdicts = [self.violated.cpu().numpy(), self.proved.cpu().numpy()]
        return np.select(verdicts, ["violated", "proved"], "undecided").tolist()

    def __str__(self) -> str:
        worst = int(self.worst_value.argmin())
        point = self.worst_point.reshape(-1, self.worst_point.shape[-1])[worst].tolist()
        names, counts = np.unique(self.status, return_counts=True)
        status = ", ".join(f"{n} {name}" for name, n in zip(names, counts))
        return (
            f"{self.name}: {status if self.proved.ndim else self.status}; lower bound "
            f"{self.lower_bound.min():.3g}, least value found {self.worst_value.min():.3g} at "
            f"x = {', '.join(f'{value:.6g}' for value in point)}"
        )


@dataclass(frozen=True, repr=False)
class Certificate:
    """One `Report` per constraint, in their order; index or iterate it."""

    reports: tuple[Report, ...]
    solved: bool = True

    @property
    def holds(self) -> bool:
        """Whether every constraint of every problem is proved."""
        return self.solved and all(bool(report.proved.all()) for report in self.reports)

    def __getitem__(self, index: int) -> Report:
        return self.reports[index]

    def __len__(self) -> int:
        return len(self.reports)

    def __bool__(self) -> bool:
        return self.holds

    def __repr__(self) -> str:
        verdict = "every constraint is proved" if self.holds else "not every constraint is proved"
        return "\n  ".join([f"Certificate: {verdict}", *map(str, self.reports)])
