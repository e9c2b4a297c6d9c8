"""Balls and their spheres, as sets that can be sampled."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchksos.domains.box import (
    BOUNDARY_TOLERANCE,
    Box,
    Face,
    Region,
    read_geometry,
    round_coordinates,
    sample_halton,
)


class Ball(Region):
    """The inputs with `‖(x - centre) / radius‖ ≤ 1`.

    Args:
        centre: One number per input.
        radius: A number; or one per input, for an ellipsoid.

    Example:
        >>> Ball([0, 1], 0.5).hull
        Box([-0.5, 0.5], [0.5, 1.5])
    """

    def __init__(self, centre: Any, radius: Any = 1.0) -> None:
        self.centre = np.atleast_1d(read_geometry(centre, "A ball's centre"))
        self.radius = read_geometry(radius, "A ball's radius")
        if self.centre.ndim != 1 or self.radius.shape not in ((), self.centre.shape):
            raise ValueError("A ball takes one centre `(d,)`, and one radius or one per input.")
        if not (self.radius > 0).all():
            raise ValueError(f"A ball's radius must be positive, not {self.radius.tolist()}.")

    @property
    def hull(self) -> Box:
        ends = round_coordinates(np.stack([self.centre - self.radius, self.centre + self.radius]))
        return Box.from_floats(*ends.tolist())

    def standardise(self, x: Tensor) -> Tensor:
        return (x - x.new_tensor(self.centre)) / x.new_tensor(self.radius)

    def map_from_unit(self, unit: np.ndarray) -> Tensor:
        return torch.from_numpy(self.centre + self.radius * unit)

    def points(self, count: int) -> Tensor:
        inputs = len(self.centre)
        if inputs == 1:
            return self.hull.points(count)
        cube = sample_halton(count + 1, inputs + 1)[1:]
        # Stretched and clipped, so that some points lie on the sphere.
        radii = np.minimum(cube[:, :1] ** (1 / inputs) * (1 + count ** (-1 / inputs)), 1)
        return self.map_from_unit(radii * _map_to_directions(cube[:, 1:]))

    def contains(self, x: Tensor) -> Tensor:
        return self.standardise(x).norm(dim=-1) <= 1 + BOUNDARY_TOLERANCE

    def faces(self) -> list[Face]:
        axes = range(len(self.centre))
        return [Face(Sphere(self), {axis: InwardNormal(self, axis) for axis in axes})]

    def __repr__(self) -> str:
        return f"Ball({self.centre.tolist()}, {self.radius.tolist()})"


@dataclass(frozen=True)
class InwardNormal:
    """One entry of a ball's inward normal, as a function of x."""

    ball: Ball
    axis: int

    def __call__(self, x: Tensor) -> Tensor:
        weights = x.new_tensor(self.ball.radius.min() / self.ball.radius)
        return -(self.ball.standardise(x) * weights)[..., self.axis]


@dataclass(frozen=True)
class Sphere(Region):
    """The boundary of a ball of two inputs or more."""

    ball: Ball

    @property
    def hull(self) -> Box:
        return self.ball.hull

    def points(self, count: int) -> Tensor:
        """Equal angles on a circle, a Fibonacci lattice on a sphere, and else Halton directions."""
        inputs, steps = len(self.ball.centre), np.arange(count)
        if inputs > 3:
            return self.ball.map_from_unit(_map_to_directions(sample_halton(count + 1, inputs)[1:]))
        angles = steps * (2 * np.pi / count if inputs == 2 else np.pi * (3 - np.sqrt(5)))
        unit = np.stack([np.cos(angles), np.sin(angles)], -1)
        if inputs == 3:
            height = (1 - (2 * steps + 1) / count)[:, None]
            unit = np.hstack([unit * np.sqrt(1 - height**2), height])
        return self.ball.map_from_unit(unit)

    def contains(self, x: Tensor) -> Tensor:
        return (self.ball.standardise(x).norm(dim=-1) - 1).abs() <= BOUNDARY_TOLERANCE

    def __repr__(self) -> str:
        return f"the boundary of {self.ball}"


def _map_to_directions(cube: np.ndarray) -> np.ndarray:
    """Evenly spread unit vectors, from evenly spread points inside the unit cube."""
    normal = torch.special.ndtri(torch.from_numpy(cube)).numpy()
    return normal / np.linalg.norm(normal, axis=1, keepdims=True)
