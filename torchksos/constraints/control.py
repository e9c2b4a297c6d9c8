"""Bounds on the control of a linear system."""

from collections.abc import Iterator
from typing import Any

import torch

from torchksos.constraints.base import Constraint, Signature
from torchksos.constraints.conditions import AffineConstraint, Expression, Term
from torchksos.domains.box import Region
from torchksos.errors import UnsupportedError
from torchksos.kernels.control import Controllability
from torchksos.tensors import register_value


class BoundedControl(Constraint):
    """`lower ≤ u(t) ≤ upper` for the control `u = B⁺ (f' - A f)` of a `Controllability` kernel.

    Args:
        system: The layer's kernel. The columns of its B must be independent.
        lower: A number, a tensor whose axes are the batch's, a function of t, or None.
        upper: Likewise.
        control: The index of the control that it constrains; by default all.
        region: Where it holds; by default the whole domain.
    """

    lower: Any
    upper: Any

    def __init__(
        self,
        system: Controllability,
        lower: Any = None,
        upper: Any = None,
        *,
        control: int | None = None,
        region: Region | None = None,
    ) -> None:
        super().__init__(region=region)
        if not isinstance(system, Controllability):
            raise TypeError("BoundedControl takes the layer's Controllability kernel first.")
        if lower is None and upper is None:
            raise ValueError("BoundedControl needs a lower bound, an upper bound or both.")
        self.system, self.control = system, control
        register_value(self, "lower", lower)
        register_value(self, "upper", upper)

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        A, B = self.system.matrices(signature.device)
        states, controls = B.shape
        if (signature.inputs, signature.outputs) != (1, states):
            raise ValueError(f"{self} needs one input, time, and outputs={states}.")
        if torch.linalg.matrix_rank(B.detach()) < controls:
            raise UnsupportedError(f"{self} needs a B whose columns are independent.")
        inverse = torch.linalg.pinv(B)
        factors = torch.stack([-inverse @ A, inverse], -1)
        control_indices = (
            range(controls)
            if self.control is None
            else [self.validate_index(self.control, controls, "control")]
        )
        # The bounds are checked, and given their signs, as those of a single output.
        scalar = Signature(1, 1, False, signature.device)
        for bound in self.between(scalar, (0,), self.lower, self.upper):
            sign, offset = bound.terms[0].coefficient, bound.entries[0].offset
            for index in control_indices:
                terms = (
                    Term(
                        self.resolve_value(sign * factors[index, state, order], signature),
                        (order,),
                        state,
                    )
                    for state in range(states)
                    for order in range(2)
                )
                yield self.condition(signature, Expression(tuple(terms), offset))

    def arguments(self) -> dict[str, Any]:
        return {"lower": self.lower, "upper": self.upper, "control": self.control}
