"""Convex polytopes and their facets, as sets that can be sampled."""

import math
from functools import cached_property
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
from torchksos.errors import TooLargeError

#: The most inputs of a polytope, whose vertices are listed.
MAX_INPUTS = 8
# The most sets of d / 2 inequalities, which is the order of the number of vertices.
_MAX_COMBINATIONS = 10**6


class Hull(Region):
    """The convex hull of `vertices`, which is where `normals @ x ≤ offsets`. It may be flat."""

    def __init__(self, vertices: np.ndarray, normals: np.ndarray, offsets: np.ndarray) -> None:
        self.vertices, self.normals, self.offsets = vertices, normals, offsets

    @property
    def hull(self) -> Box:
        return Box.around(self.vertices)

    def slack(self, x: Tensor) -> Tensor:
        """Each inequality's slack at points `(..., d)`, as a fraction of the set's size."""
        extent = np.abs(self.normals) @ np.array(self.hull.widths)
        return (x.new_tensor(self.offsets) - x @ x.new_tensor(self.normals).T) / x.new_tensor(
            extent
        )

    def contains(self, x: Tensor) -> Tensor:
        return (self.slack(x) >= -BOUNDARY_TOLERANCE).all(-1)

    @cached_property
    def affine_coordinates(self) -> np.ndarray:
        """The vertices in coordinates of the affine space that they span."""
        unit = (self.vertices - self.vertices[0]) / np.array(self.hull.widths)
        _, sizes, axes = np.linalg.svd(unit, full_matrices=False)
        return unit @ axes[sizes > BOUNDARY_TOLERANCE].T

    def points(self, count: int) -> Tensor:
        """An even grid on a segment; else the vertices, and then points of a triangulation."""
        from scipy.spatial import Delaunay

        vertices, coordinates = self.vertices, self.affine_coordinates
        rank = coordinates.shape[1]
        if rank == 1:
            fractions = Box(0, 1).points(count).numpy()
            first, last = vertices[coordinates.argmin()], vertices[coordinates.argmax()]
            return torch.from_numpy((1 - fractions) * first + fractions * last)
        corners = vertices if len(vertices) <= count else vertices[:0]
        simplices = Delaunay(coordinates).simplices
        volumes = np.abs(
            np.linalg.det(coordinates[simplices[:, 1:]] - coordinates[simplices[:, :1]])
        ).cumsum()
        cube = sample_halton(count + 1 - len(corners), rank)[1:]
        # The first coordinate picks a simplex by volume, and what is left of it is used again.
        index = np.searchsorted(volumes, cube[:, 0] * volumes[-1])
        cube[:, 0] = np.interp(cube[:, 0] * volumes[-1], [0, *volumes], range(len(volumes) + 1))
        cube[:, 0] -= index
        weights = np.diff(np.sort(cube, 1), axis=1, prepend=0, append=1)
        # Clipped, so that some points lie on the boundary.
        weights = np.maximum(weights - min(count ** (-1 / rank), 1 / (rank + 1)) / 2, 0)
        weights /= weights.sum(1, keepdims=True)
        inner = np.einsum("mk,mkd->md", weights, vertices[simplices[index]])
        return torch.from_numpy(np.vstack([corners, inner]))

    def __repr__(self) -> str:
        return f"the facet with {len(self.vertices)} vertices in {self.hull}"


class Polytope(Hull):
    """The inputs with `normals @ x ≤ offsets`: a bounded set with an interior.

    Args:
        normals: `(F, d)`, pointing outward, for up to eight inputs. Redundant rows are allowed.
        offsets: `(F,)`.

    Example:
        >>> triangle = Polytope([[-1, 0], [0, -1], [1, 1]], [0, 0, 2])
        >>> triangle.hull
        Box([0.0, 0.0], [2.0, 2.0])
    """

    def __init__(self, normals: Any, offsets: Any) -> None:
        normals = read_geometry(normals, "A polytope's normals")
        offsets = read_geometry(offsets, "A polytope's offsets")
        if normals.ndim != 2 or offsets.shape != normals.shape[:1] or not normals.any(1).all():
            raise ValueError(
                "A polytope takes non-zero normals (F, d) and offsets (F,), but got "
                f"{normals.shape} and {offsets.shape}."
            )
        _validate_size(*normals.shape)
        lengths = np.linalg.norm(normals, axis=1)
        normals, offsets = normals / lengths[:, None], offsets / lengths
        super().__init__(round_coordinates(_compute_vertices(normals, offsets)), normals, offsets)

    @classmethod
    def around(cls, x: Any) -> "Polytope":
        """The convex hull of points `(N, d)` of two inputs or more."""
        from scipy.spatial import ConvexHull, QhullError

        points = read_geometry(x, "The points")
        if points.ndim != 2 or points.shape[1] < 2:
            raise ValueError(f"Polytope.around takes points (N, d) with d ≥ 2, not {points.shape}.")
        _validate_size(len(points) if points.shape[1] > 3 else 0, points.shape[1])
        box = Box.around(points)
        try:
            planes = ConvexHull((points - box.low) / box.widths).equations
        except QhullError:
            raise ValueError(
                "The points lie in one plane, so their hull has no interior."
            ) from None
        normals = planes[:, :-1].round(14) / box.widths
        return cls(normals, normals @ box.low - planes[:, -1])

    def faces(self) -> list[Face]:
        incidence = (
            self.slack(torch.from_numpy(self.vertices)).abs() <= BOUNDARY_TOLERANCE
        ).numpy()
        faces = []
        for row in np.sort(np.unique(incidence, axis=1, return_index=True)[1]):
            normal, vertices = self.normals[row], self.vertices[incidence[:, row]]
            normals = np.vstack([self.normals, -normal])
            facet = Hull(vertices, normals, np.append(self.offsets, -self.offsets[row]))
            if len(vertices) and facet.affine_coordinates.shape[1] == len(normal) - 1:
                faces.append(Face(facet, {j: -n for j, n in enumerate(normal.tolist()) if n}))
        return faces

    def __repr__(self) -> str:
        return f"Polytope({len(self.vertices)} vertices in {self.hull})"


def _validate_size(count: int, inputs: int) -> None:
    if inputs > MAX_INPUTS or math.comb(count, inputs // 2) > _MAX_COMBINATIONS:
        raise TooLargeError(
            f"A polytope from {count} rows of {inputs} inputs can have too many vertices to list. "
            f"Use fewer rows and at most {MAX_INPUTS} inputs, or a Box or a Ball."
        )


def _compute_vertices(normals: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    from scipy.spatial import HalfspaceIntersection

    def standardise_halfspaces(
        origin: np.ndarray, scale: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.linalg.norm(normals * scale, axis=1)
        return normals * scale / lengths[:, None], (offsets - normals @ origin) / lengths

    # Tolerances are absolute, so the set is brought to size one: roughly, then by its own box.
    inputs, scale = normals.shape[1], _estimate_scales(np.column_stack([normals, offsets]))
    origin = scale * np.linalg.lstsq(*standardise_halfspaces(np.zeros(inputs), scale))[0]
    scale *= np.abs(standardise_halfspaces(origin, scale)[1]).max() or 1.0
    costs = np.vstack([np.eye(inputs), -np.eye(inputs)])
    box = Box.around(
        [_solve_linear_program(cost, *standardise_halfspaces(origin, scale)) for cost in costs]
    )
    origin, scale = origin + scale * box.low, scale * box.widths
    rows, bounds = standardise_halfspaces(origin, scale)

    # The largest ball inside.
    ball = _solve_linear_program(
        -np.eye(inputs + 1)[-1], np.column_stack([rows, np.ones(len(rows))]), bounds
    )
    if ball[-1] < 10 * BOUNDARY_TOLERANCE:
        raise ValueError("The polytope has no interior: drop an input that it holds fixed.")
    if inputs == 1:
        return origin + scale * np.array([[0.0], [1.0]])
    corners = HalfspaceIntersection(np.column_stack([rows, -bounds]), ball[:-1]).intersections
    return origin + scale * corners[np.unique(corners.round(9), axis=0, return_index=True)[1]]


def _estimate_scales(table: np.ndarray) -> np.ndarray:
    """The inputs' sizes that balance the entries of `[normals | offsets]` on a log scale."""
    nonzero_mask = table != 0
    logs, weights = (
        np.log(np.abs(table) + ~nonzero_mask),
        nonzero_mask / nonzero_mask.sum(1, keepdims=True),
    )
    centred = (logs - (weights * logs).sum(1, keepdims=True)) * nonzero_mask
    columns = np.linalg.lstsq(
        np.diag(nonzero_mask.sum(0)) - nonzero_mask.T @ weights, centred.sum(0)
    )[0]
    return np.exp(columns[-1] - columns[:-1])


def _solve_linear_program(cost: np.ndarray, rows: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    from scipy.optimize import linprog

    result = linprog(cost, rows, bounds, bounds=(None, None))
    if not result.success:
        raise ValueError("The polytope is empty or unbounded: check the signs of its normals.")
    return result.x
