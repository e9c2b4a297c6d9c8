"""The functions that a fit ranges over, and where their coefficients stand among the variables."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torchksos.constraints.conditions import AffineConstraint
from torchksos.domains.box import Box
from torchksos.errors import TooLargeError
from torchksos.features.basis import Basis, build_basis
from torchksos.features.centres import Sites, round_length
from torchksos.features.dense_pins import build_narrow_component
from torchksos.kernels.base import BaseKernel, Order
from torchksos.tensors import cat_problems, multiply_batches, select_problems

#: The most coefficients of one problem, over all outputs and groups.
MAX_COEFFICIENTS = 6000
#: The most problems times their coefficients squared.
MAX_BATCH_ENTRIES = 1e8


@dataclass(frozen=True)
class Summand:
    """A basis, the inputs that it reads, and the factor on its features."""

    basis: Basis
    inputs: tuple[int, ...]
    gain: Tensor | float

    @property
    def size(self) -> int:
        return self.basis.transform.shape[-1]

    @cached_property
    def transform(self) -> Tensor:
        """`(B, sections, size)`, from its variables to its sections' coefficients."""
        if isinstance(self.gain, float) and self.gain == 1:
            return self.basis.transform
        # The first use may be without gradients, and a later one with them.
        with torch.inference_mode(False), torch.set_grad_enabled(self._is_tracked()):
            return self.basis.transform * self.gain

    def _is_tracked(self) -> bool:
        return self.basis.transform.requires_grad or torch.as_tensor(self.gain).requires_grad

    def own(self, x: Tensor) -> Tensor:
        """Its columns of points in all inputs."""
        return x if len(self.inputs) == x.shape[-1] else x[..., list(self.inputs)]

    def own_order(self, order: Order) -> Order | None:
        """Its part of a multi-index, or None if that derivative of it is zero."""
        own = tuple(order[j] for j in self.inputs)
        return own if sum(own) == sum(order) else None


@dataclass(frozen=True)
class FeatureMap:
    """`f_q = intercept_q + Σ gain · sections @ transform @ w`, summed over the summands.

    The variables are each latent function's w, then the intercepts. Scalar kernels have a
    latent function per output; a matrix-valued kernel has one, whose channels are the outputs.
    The gains make the features about one in size, so `‖f‖² = ‖w‖² / variance`.
    """

    summands: tuple[Summand, ...]
    outputs: int
    intercept: bool
    variance: Tensor | float

    @classmethod
    def build(
        cls,
        kernel: BaseKernel,
        sites: Sites,
        outputs: int,
        intercept: bool,
        plans: tuple[Tensor | None, ...] | None,
        constraints: Sequence[AffineConstraint] = (),
    ) -> "FeatureMap":
        components = kernel.components(sites.domain, sites.device)
        planned = None if plans is None else len(plans) > len(components)
        if narrow := build_narrow_component(components, constraints, sites.domain, planned):
            components = [*components, narrow]
        if plans is not None and len(plans) != len(components):
            raise ValueError("This plan was made for another kernel: pass plan=None.")
        bases, size = [], 0
        for part, plan in zip(components, plans or itertools.repeat(None)):
            bases.append(build_basis(part.kernel, sites.select(part.inputs), plan))
            size += bases[-1].transform.shape[-1] * (1 if bases[-1].channels else outputs)
            if size > MAX_COEFFICIENTS:
                raise TooLargeError(
                    f"This kernel needs over {MAX_COEFFICIENTS} coefficients for {outputs} "
                    "output(s). Widen its bandwidths, or use fewer groups or outputs."
                )
        channels = {basis.channels for basis in bases}
        if channels not in ({None}, {outputs}):
            raise ValueError(
                f"A matrix-valued kernel needs outputs={max(c or 0 for c in channels)}, "
                "and adds only to its like."
            )
        variance = (
            sum(part.weight * basis.peak() for part, basis in zip(components, bases)) + 1e-300
        )
        summands = tuple(
            Summand(basis, part.inputs, (part.weight / variance) ** 0.5)
            for basis, part in zip(bases, components)
        )
        return cls(summands, outputs, intercept and kernel.allows_intercept, variance)

    def validate_batch_size(self, count: int) -> None:
        if count * self.size**2 > MAX_BATCH_ENTRIES:
            raise TooLargeError(
                f"{count:,} problems of {self.size:,} coefficients each are too large to solve at "
                f"once; the limit is {int(MAX_BATCH_ENTRIES / self.size**2):,}. Split the batch, "
                "or widen the bandwidth."
            )

    def truncated(self, tolerance: Tensor) -> tuple["FeatureMap", Tensor]:
        """The space without features below the tolerance `(B,)`, and which of `design`'s it keeps.

        Where the problems of a batch keep different ones, the features are zeroed as needed.
        """
        summands = tuple(replace(s, basis=s.basis.truncated(tolerance)) for s in self.summands)
        kept = [i for first, s in zip(self.starts, summands) for i in range(first, first + s.size)]
        space = FeatureMap(summands, self.outputs, self.intercept, self.variance)
        return space, torch.tensor(kept + [self.rank] * self.intercept, device=tolerance.device)

    def present(self) -> Tensor | None:
        """`(B, c)`: which of `design`'s columns `truncated` left to each problem; None for all."""
        if all(len(s.basis.transform) == 1 for s in self.summands):
            return None
        columns = [s.basis.transform.detach().any(1) for s in self.summands]
        return cat_problems(columns + [columns[0].new_ones(1, 1)] * self.intercept, 1)

    @property
    def coupled(self) -> bool:
        return self.summands[0].basis.channels is not None

    @property
    def latents(self) -> int:
        return 1 if self.coupled else self.outputs

    @cached_property
    def starts(self) -> tuple[int, ...]:
        return tuple(itertools.accumulate((s.size for s in self.summands), initial=0))

    @property
    def rank(self) -> int:
        return self.starts[-1]

    @property
    def size(self) -> int:
        return self.latents * self.rank + self.outputs * self.intercept

    def latent(self, output: int) -> int:
        return 0 if self.coupled else output

    def weight_columns(self, latent: int, summand: int) -> range:
        first = latent * self.rank
        return range(first + self.starts[summand], first + self.starts[summand + 1])

    def get_summand(self, columns: range) -> Summand | None:
        """The summand whose w these columns are, if any."""
        if columns.start >= self.latents * self.rank:
            return None
        return self.summands[self.starts.index(columns.start % self.rank)]

    def lengths(self, domain: Box, summands: Iterable[int] | None = None) -> list[float]:
        """Per input, the shortest distance over which functions vary, rounded as plans are."""
        widths = domain.widths
        lengths = list(widths)
        for summand in self.summands if summands is None else (self.summands[i] for i in summands):
            for axis, length in zip(summand.inputs, summand.basis.lengths):
                width = widths[axis]
                lengths[axis] = min(lengths[axis], width * round_length(length, width))
        return lengths

    def intercept_column(self, output: int) -> range:
        first = self.latents * self.rank + output
        return range(first, first + 1)

    def output_columns(self, device: torch.device) -> Tensor:
        """The variables `(Q, c)` that `design` multiplies."""
        columns = [
            [*range(self.latent(q) * self.rank, (self.latent(q) + 1) * self.rank)]
            + [*self.intercept_column(q)] * self.intercept
            for q in range(self.outputs)
        ]
        return torch.tensor(columns, device=device)

    def compute_features(self, x: Tensor, channel: int) -> Tensor:
        """The features and the intercept's ones at x, `(B, N, c)`."""
        parts = [
            multiply_batches(s.basis.sections(s.own(x), (0,) * len(s.inputs), channel), s.transform)
            for s in self.summands
        ]
        return cat_problems(parts + [x.new_ones(1, x.shape[1], 1)] * self.intercept, -1)

    def design(self, x: Tensor) -> Tensor:
        """The features of each output, `(B, Q, N, c)`; Q is 1 if they share them."""
        channels = range(self.outputs if self.coupled else 1)
        return cat_problems([self.compute_features(x, q).unsqueeze(1) for q in channels], 1)

    def select(self, index: Tensor) -> "FeatureMap":
        """The features of some problems of the batch."""
        if all(len(summand.basis.transform) == 1 for summand in self.summands):
            return self
        summands = (replace(s, basis=select_problems(s.basis, index)) for s in self.summands)
        return replace(self, summands=tuple(summands))

    def translate(self, origin: Tensor) -> "FeatureMap":
        """The same functions of `x - origin`."""
        summands = (replace(s, basis=s.basis.translate(s.own(origin))) for s in self.summands)
        return replace(self, summands=tuple(summands))
