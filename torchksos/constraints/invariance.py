"""Vector fields whose trajectories stay in a set."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torchksos.constraints.base import Constraint, Signature
from torchksos.constraints.conditions import AffineConstraint, Expression, Term
from torchksos.domains.ball import Ball
from torchksos.domains.box import Box, Face
from torchksos.domains.polytope import Polytope
from torchksos.errors import UnsupportedError


class Invariant(Constraint):
    """`⟨n(x), f(x)⟩ ≤ 0` on a set's boundary, so that trajectories of `x' = f(x)` stay inside.

    n is the outer normal; at a corner, that of each face that meets there. A method's count of
    points is split evenly over the faces. `SOC()` guarantees it on a box; a ball or a polytope
    takes `KSoS` or `Sampled`.

    Args:
        set: A `Box`, a `Ball` or a `Polytope`. A box's ends may be infinite: `Box(0, math.inf)`
            keeps all states non-negative.
        region: With a box: the part of its boundary where the field may not point outward.
        output: The outputs that are the velocities of the inputs in turn; by default all.

    Example:
        >>> import torch, torchksos as ks
        >>> x = torch.rand(30, 2)
        >>> layer = ks.ShapeConstrainedRegression([ks.Invariant(ks.Box(0, 1))], outputs=2)
        >>> layer(x, x * (1.1 - x)).certify().holds
        True
    """

    clamps_outside = True

    def __init__(self, set: Box | Ball | Polytope, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(set, Box | Ball | Polytope):
            raise TypeError(f"Invariant takes a Box, a Ball or a Polytope, not {set!r}.")
        if any(a == b for a, b in zip(set.hull.low, set.hull.high)):
            raise ValueError(f"Invariant needs a set with an interior, not {set}.")
        # With one input, every set is an interval.
        self.set = set.hull if set.hull.inputs == 1 else set
        if self.region and not (isinstance(self.set, Box) and isinstance(self.region, Box)):
            raise UnsupportedError("Invariant takes region= only when both sets are boxes.")
        self._facets = None if isinstance(self.set, Box) else self.set.faces()

    def inputs(self) -> int | None:
        return self.set.hull.inputs

    def _list_faces(self, inputs: int) -> list[Face]:
        box = self.set.hull.expand(inputs, f"The set of {self}")
        faces = self._facets or box.faces()
        if self.region:
            part = self.region.hull.expand(inputs, f"The region of {self}")
            faces = [
                replace(f, region=f.region.hull & part)
                for f in faces
                if f.region.hull.intersects(part)
            ]
        if not faces:
            raise ValueError(f"{self} has no finite boundary: give it a finite end.")
        return faces

    def conditions(self, signature: Signature) -> Iterator[AffineConstraint]:
        outputs, faces = self.get_output_indices(signature), self._list_faces(signature.inputs)
        if signature.inputs > 1 and (len(outputs) != signature.inputs or not signature.vector):
            raise ValueError(
                f"{self} needs a vector field, with one output for each input: set "
                f"outputs={signature.inputs}, or name the velocities with output=."
            )
        for field in [outputs] if signature.inputs > 1 else [[output] for output in outputs]:
            for face in faces:
                terms = (
                    Term(self.resolve_value(entry, signature), signature.order(), field[axis])
                    for axis, entry in face.inward.items()
                )
                yield AffineConstraint(
                    (Expression(tuple(terms)),), face.region, share=1 / len(faces)
                )

    def arguments(self) -> dict[str, Any]:
        return {"set": self.set}
