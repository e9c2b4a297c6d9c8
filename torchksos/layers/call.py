"""The arguments of one call of a layer, validated and with one flat batch axis."""

from dataclasses import dataclass, replace

import torch

from torchksos.constraints.base import Constraint, Signature
from torchksos.constraints.conditions import AffineConstraint
from torchksos.constraints.warping import warp_conditions
from torchksos.domains.box import Box
from torchksos.features.warp import BoundWarp, Warp
from torchksos.objectives.dataset import Dataset


@dataclass(frozen=True)
class Call:
    """B problems on one domain.

    Attributes:
        dataset: None for the function of least norm.
        conditions: Those of the `constraints`; their `constraint_index` also indexes `names`.
        batch: The shape that the B problems had in the call.
        warp: What has been applied to the samples and the conditions.
    """

    dataset: Dataset | None
    constraints: list[Constraint]
    names: tuple[str, ...]
    conditions: list[AffineConstraint]
    domain: Box
    batch: torch.Size
    signature: Signature
    warp: BoundWarp | None = None

    def apply_warp(self, warp: Warp) -> "Call":
        """The same problems in the warped inputs. The domain maps onto itself."""
        bound = warp.bind(self.domain).to(self.signature.device)
        return replace(
            self,
            dataset=self.dataset and replace(self.dataset, x=bound(self.dataset.x)),
            conditions=warp_conditions(self.conditions, bound, self.names),
            warp=bound,
        )
