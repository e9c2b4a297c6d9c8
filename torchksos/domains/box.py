"""Regions, and the box that every domain is."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchksos.tensors import as_float64

#: A point this far outside a set, as a fraction of the set's size, counts as inside.
BOUNDARY_TOLERANCE = 1e-7


class Region(ABC):
    """A compact set of inputs that can be sampled."""

    @property
    @abstractmethod
    def hull(self) -> "Box":
        """The smallest box around the set."""

    @abstractmethod
    def points(self, count: int) -> Tensor:
        """About `count` evenly spread points, `(M, d)`, deterministic."""

    @abstractmethod
    def contains(self, x: Tensor) -> Tensor:
        """Which of the points `(..., d)` lie in the set, to rounding."""

    def within(self, domain: "Box") -> "Region":
        """The part that lies in the domain. Only a box can be clipped: any other set must fit."""
        hull = self.hull.expand(domain.inputs, repr(self))
        if not domain.contains(torch.stack([hull.lower, hull.upper])).all():
            raise ValueError(f"{self} extends beyond the domain {domain}: widen domain=.")
        return self


def read_geometry(value: Any, name: str) -> np.ndarray:
    """Finite numbers that define a set."""
    tensor = as_float64(value, torch.device("cpu"), name)
    if tensor.requires_grad or not tensor.numel() or not tensor.isfinite().all():
        raise ValueError(f"{name} must be finite numbers without gradients.")
    return tensor.numpy().copy()


def round_coordinates(points: np.ndarray) -> np.ndarray:
    """Computed points `(N, d)` without their last digits, so that 0.3 - 0.1 is on a face at 0.2."""
    digits = [13 - math.ceil(math.log10(width)) for width in Box.around(points).widths]
    return np.array([[round(a, n) + 0.0 for a, n in zip(row, digits)] for row in points.tolist()])


def sample_halton(count: int, inputs: int) -> np.ndarray:
    """The first points `(count, inputs)` of the Halton sequence in the unit cube."""
    from scipy.stats import qmc

    return qmc.Halton(inputs, scramble=False).random(count)


@dataclass(frozen=True)
class Face:
    """A smooth piece of a set's boundary.

    Attributes:
        inward: By input, the inward normal's entries that are not zero: numbers or functions of x.
    """

    region: Region
    inward: dict[int, Any]


class Box(Region):
    """The inputs with `lower ≤ x ≤ upper`.

    Args:
        lower: A number for all inputs, or one per input. A region's ends may be infinite.
        upper: Likewise. An input whose ends are equal is held at that value.

    Example:
        >>> Box(0, [1, 2])
        Box([0.0, 0.0], [1.0, 2.0])
    """

    def __init__(self, lower: Any, upper: Any) -> None:
        ends = [as_float64(end, name="A box's end") for end in (lower, upper)]
        if any(end.requires_grad for end in ends):
            raise ValueError("A box is not differentiable: detach its ends.")
        if any(end.ndim > 1 for end in ends):
            raise ValueError(
                "A box's ends are numbers, or one per input: all problems of a batch share it."
            )
        low, high = (tuple(end.reshape(-1).tolist()) for end in ends)
        self.scalar = ends[0].ndim == ends[1].ndim == 0
        if len(low) != len(high) and 1 not in (len(low), len(high)):
            raise ValueError(f"A box has {len(low)} lower ends and {len(high)} upper ends.")
        self.low: tuple[float, ...] = low * len(high) if len(low) == 1 else low
        self.high: tuple[float, ...] = high * len(low) if len(high) == 1 else high
        if not self.low or not all(a <= b for a, b in zip(self.low, self.high)):
            raise ValueError(f"A box needs lower ≤ upper and no NaN, but got {self}.")

    @classmethod
    def from_floats(cls, low: Any, high: Any) -> "Box":
        """A box from two iterables of floats that need no checks."""
        box = cls.__new__(cls)
        box.low, box.high, box.scalar = tuple(low), tuple(high), False
        return box

    @classmethod
    def around(cls, x: Any) -> "Box":
        """The smallest box around points `(..., d)`, or `(N,)` with one input."""
        points = as_float64(x).detach()
        points = points.reshape(-1, points.shape[-1] if points.ndim > 1 else 1)
        return cls.from_floats(points.amin(0).tolist(), points.amax(0).tolist())

    @property
    def lower(self) -> Tensor:
        return torch.tensor(self.low, dtype=torch.float64)

    @property
    def upper(self) -> Tensor:
        return torch.tensor(self.high, dtype=torch.float64)

    @property
    def inputs(self) -> int:
        return len(self.low)

    @property
    def widths(self) -> tuple[float, ...]:
        """Each input's range. A constant input has none, and gets its own size instead."""
        return tuple(b - a or abs(a) or 1.0 for a, b in zip(self.low, self.high))

    @property
    def hull(self) -> "Box":
        return self

    def expand(self, inputs: int, name: str = "The box") -> "Box":
        if self.scalar:
            return Box.from_floats(self.low * inputs, self.high * inputs)
        if self.inputs != inputs:
            raise ValueError(f"{name} has {self.inputs} inputs, but x has {inputs}.")
        return self

    def select(self, inputs: tuple[int, ...]) -> "Box":
        return Box.from_floats((self.low[j] for j in inputs), (self.high[j] for j in inputs))

    def intersects(self, other: "Box") -> bool:
        lows, highs = map(max, self.low, other.low), map(min, self.high, other.high)
        return all(a <= b for a, b in zip(lows, highs))

    def __and__(self, other: "Box") -> "Box":
        if not self.intersects(other):
            raise ValueError(f"{self} and {other} do not meet: widen domain= or move region=.")
        return Box.from_floats(map(max, self.low, other.low), map(min, self.high, other.high))

    def within(self, domain: "Box") -> "Box":
        return self & domain

    def faces(self) -> list["Face"]:
        """The faces at its finite ends."""
        faces = []
        for axis, ends in enumerate(zip(self.low, self.high)):
            for sign, end in zip((1.0, -1.0), ends):
                if math.isfinite(end):
                    low, high = list(self.low), list(self.high)
                    low[axis] = high[axis] = end
                    faces.append(Face(Box.from_floats(low, high), {axis: sign}))
        return faces

    def points(self, count: int) -> Tensor:
        """A grid if `count` is a power of the free inputs' number, else a Halton sequence."""
        free = [j for j, (a, b) in enumerate(zip(self.low, self.high)) if b > a]
        if not free:
            return self.lower[None]
        side = round(count ** (1 / len(free)))
        if side ** len(free) == count:
            axis = np.linspace(0, 1, side) if side > 1 else np.array([0.5])
            fractions = np.stack(np.meshgrid(*[axis] * len(free), indexing="ij"), -1)
        else:
            # Stretched and clipped, so that some points lie on the faces.
            stretch = side / (side - 1) if side > 2 else 1
            fractions = np.clip(0.5 + (sample_halton(count, len(free)) - 0.5) * stretch, 0, 1)
        unit = torch.zeros(count, self.inputs, dtype=torch.float64)
        unit[:, free] = torch.from_numpy(fractions.reshape(count, -1))
        return torch.lerp(self.lower, self.upper, unit)

    def contains(self, x: Tensor) -> Tensor:
        tolerance = x.new_tensor(
            [BOUNDARY_TOLERANCE * w if math.isfinite(w) else 0.0 for w in self.widths]
        )
        return ((x >= self.lower.to(x) - tolerance) & (x <= self.upper.to(x) + tolerance)).all(-1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and (self.low, self.high) == (other.low, other.high)

    def __hash__(self) -> int:
        return hash((self.low, self.high))

    def __repr__(self) -> str:
        if self.inputs == 1:
            return f"Box({self.low[0]:g}, {self.high[0]:g})"
        return f"Box({list(self.low)}, {list(self.high)})"
