"""The interface that all cones share."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from torchksos.programs.conic import Block

State = tuple[Tensor, ...]

#: The relative primal residual that an answer may have.
RESIDUAL_TOLERANCE = 2e-11


class Cone(ABC):
    """One block's part of a primal-dual point, and its part of the Newton system there.

    `state[0]` is the multiplier y of the block's rows u. Linearised, every block reads
    `Δy = dual_rhs - D Δu` with D ⪰ 0. Values per problem have the shape `(B, 1, 1)`.
    """

    state: State
    residual: Tensor
    #: How many leading entries of `state` the solver returns with gradients.
    output_count = 0

    def __init__(self, block: Block) -> None:
        self.block = block
        self.rows = block.rows

    @property
    @abstractmethod
    def degree(self) -> int:
        """The number of complementary pairs."""

    @abstractmethod
    def initialise(self, u: Tensor, barrier: Tensor, warm_start: State | None) -> None:
        """Move to a well-centred point near u and the warm-start multipliers."""

    @abstractmethod
    def linearise(self, u: Tensor) -> None:
        """Compute D and the primal residual."""

    @abstractmethod
    def compute_gram(self) -> Tensor:
        """`Gᵀ D G`, `(B, K, c, c)`."""

    @abstractmethod
    def apply_weight(self, du: Tensor) -> Tensor:
        """`D Δu`."""

    @abstractmethod
    def compute_dual_rhs(
        self, target: Tensor, share: Tensor | float, predicted: State | None
    ) -> Tensor:
        """Δy at Δu = 0 of a step to the barrier `target` that removes `share` of the residual."""

    @abstractmethod
    def complete_step(self, du: Tensor, dy: Tensor) -> State:
        """The step of the whole state, for the last `dual_rhs`."""

    @abstractmethod
    def compute_relative_change(self, step: State) -> Tensor:
        """The step's eigenvalues relative to the state, `(B, any)`: -1 reaches the boundary."""

    @abstractmethod
    def compute_gap(self) -> Tensor:
        """The sum of the complementary products, `(B,)`."""

    def compute_cost(self) -> Tensor | float:
        return 0.0

    def compute_error(self, u: Tensor) -> Tensor:
        """The largest residual, `(B,)`, where one is the most that an answer may have."""
        return (self.residual.abs() / (1 + u.abs())).amax((1, 2)) / RESIDUAL_TOLERANCE

    def compute_adjoint_rhs(self, cotangents: State) -> Tensor:
        """The dual_rhs of the adjoint system, given the cotangents of the block's outputs."""
        return torch.zeros_like(self.state[0])

    def compute_parameter_gradients(self, dy: Tensor) -> State:
        """The gradients of the block's parameters, given the adjoint multiplier."""
        return ()


def smooth_split(difference: Tensor, barrier: Tensor) -> tuple[Tensor, Tensor]:
    """The positive s and y with `s - y = difference` and `s y = barrier`."""
    large = 0.5 * (difference.abs() + (difference.square() + 4 * barrier).sqrt())
    small = barrier / large
    positive = difference > 0
    return torch.where(positive, large, small), torch.where(positive, small, large)
