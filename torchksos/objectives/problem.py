"""One call's problems, in features, before a method has turned their conditions into rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from torchksos.constraints.coefficients import Coefficient, Translated, Varying
from torchksos.constraints.conditions import AffineConstraint
from torchksos.constraints.implicit_equalities import find_opposed
from torchksos.domains.box import Box
from torchksos.features.feature_map import FeatureMap
from torchksos.objectives.cost import Cost
from torchksos.programs.conic import AffineMap

#: An input that lies this many of its ranges from zero is measured from its lower end.
MAX_RELATIVE_OFFSET = 64
#: Under the squared loss, fewer features than this are never truncated.
MIN_TRUNCATED_RANK = 48


@dataclass(frozen=True)
class Problem:
    """B problems over one space of functions.

    Attributes:
        batch: The shape that the B problems had in the call.
        names: Each constraint's name, by the `constraint_index` of its conditions.
        origins: If these are some of the call's problems, the flat index of each in `batch`.
        given_domain: The domain in the user's coordinates, if the problem has been translated.
    """

    space: FeatureMap
    domain: Box
    conditions: tuple[AffineConstraint, ...]
    names: tuple[str, ...]
    batch: torch.Size
    cost: Cost
    origins: np.ndarray | None = None
    given_domain: Box | None = None

    @property
    def count(self) -> int:
        return self.batch.numel() if self.origins is None else len(self.origins)

    @property
    def device(self) -> torch.device:
        return self.cost.ridge.device

    @cached_property
    def inequalities(self) -> list[AffineConstraint]:
        return [condition for condition in self.conditions if condition.points is None]

    @property
    def equalities(self) -> list[AffineConstraint]:
        return [condition for condition in self.conditions if condition.points is not None]

    @cached_property
    def opposed(self) -> list[AffineConstraint]:
        """The inequalities that could force an equality between them."""
        return find_opposed(self.inequalities)

    def list_origins(self) -> np.ndarray:
        return np.arange(self.count) if self.origins is None else self.origins

    def select(self, index: np.ndarray) -> "Problem":
        """Some of the problems, given in increasing order."""
        if len(index) == self.count:
            return self
        chosen = torch.from_numpy(index).to(self.device)

        def pick[T](value: T) -> T:
            return value[chosen] if isinstance(value, Tensor) and len(value) > 1 else value  # type: ignore[return-value]

        return replace(
            self,
            space=self.space.select(chosen),
            conditions=tuple(replace(c.map(pick), points=pick(c.points)) for c in self.conditions),
            cost=self.cost.select(pick),
            origins=self.list_origins()[index],
        )

    def translate(self) -> "Problem":
        """The problem in coordinates near zero, where the nodes of its cells are not rounded."""
        pairs = zip(self.domain.low, self.domain.widths)
        offsets = [low if abs(low) > MAX_RELATIVE_OFFSET * width else 0.0 for low, width in pairs]
        if not any(offsets):
            return self
        origin = self.cost.ridge.new_tensor(offsets)

        def translate_box(box: Box) -> Box:
            return Box.from_floats(
                *([a - b for a, b in zip(end, offsets)] for end in (box.low, box.high))
            )

        def translate_coefficient(value: Coefficient) -> Coefficient:
            if not isinstance(value, Varying):
                return value
            return replace(value, function=Translated(value.function, origin))

        constraints = tuple(
            replace(
                c.map(translate_coefficient),
                region=translate_box(c.region) if isinstance(c.region, Box) else c.region,
                points=None if c.points is None else c.points - origin,
            )
            for c in self.conditions
        )
        space, domain = self.space.translate(origin), translate_box(self.domain)
        return replace(
            self, space=space, domain=domain, conditions=constraints, given_domain=self.domain
        )

    def describe_domain(self) -> str:
        return str(self.given_domain or self.domain)

    def get_loss_columns(self) -> Tensor:
        """The variables `(terms, c)` that each term of the loss reads."""
        if self.cost.is_separable:
            return self.space.output_columns(self.device)
        return torch.arange(self.space.size, device=self.device).unsqueeze(0)

    def compute_objective(self, z: Tensor) -> Tensor:
        """`(B,)`: the loss plus the ridges at the variables `(B, n)`, in the user's units."""
        space, cost = self.space, self.cost
        feature_count = space.latents * space.rank
        value = cost.ridge * z[:, :feature_count].square().sum(1)
        if cost.intercept_ridge is not None and space.intercept:
            value = value + cost.intercept_ridge * (
                cost.centre + z[:, feature_count:]
            ).square().sum(1)
        if not cost.is_separable and space.intercept:
            intercepts = z[:, feature_count:]
            value = value + cost.ridge * (intercepts - intercepts.mean(1, True)).square().sum(1)
        if cost.squared is not None:
            (gram, moment, target_variance), own = cost.squared, z[:, self.get_loss_columns()]
            half = (gram @ own.unsqueeze(-1)).squeeze(-1) - 2 * moment
            value = value + ((half * own).sum(-1) + target_variance).sum(1)
        return value if cost.hinge is None else value + cost.hinge.compute_hinge_cost(z)

    @torch.no_grad()
    def estimate_free_fit(self) -> Tensor:
        """Roughly the variables `(B, n)` of the fit without constraints; zeros if coupled."""
        space = self.space
        if self.cost.squared_proxy is None or space.coupled or not self.cost.is_separable:
            return self.cost.ridge.new_zeros(self.count, space.size)
        gram, moment, ridge = self.cost.squared_proxy
        penalised = torch.arange(gram.shape[-1], device=self.device) < space.rank
        factor = torch.linalg.cholesky_ex(
            gram + torch.diag_embed(ridge[:, None, None] * penalised)
        )[0]
        z = torch.cholesky_solve(moment.unsqueeze(-1), factor)[..., 0].nan_to_num()
        z = z.expand(self.count, space.outputs, -1)
        return torch.cat([z[..., : space.rank].flatten(1), z[..., space.rank :].flatten(1)], 1)

    def truncated(self) -> "Problem":
        """Without the features that the ridge suppresses anyway, which cost time and digits."""
        cost, space = self.cost, self.space
        pins = sum(c.points.shape[1] for c in self.equalities if c.points is not None)
        if cost.power is None or pins > 2 or not self.inequalities or not cost.is_separable:
            return self
        order = max(sum(term.order or ()) for c in self.conditions for term in c.terms)
        curves = all(len(summand.inputs) == 1 for summand in space.summands)
        if space.rank < MIN_TRUNCATED_RANK and (cost.hinge is None or not curves):
            return self
        # These shares of the ridge cost about 1e-5 and 1e-3 of the objective.
        share = 1e-5 * 0.1 ** max(0, order - 2) if curves else 2e-2 * 0.02 ** max(0, order - 1)
        ridge = (cost.ridge / cost.gain * cost.target_scale ** (2 - cost.power)).detach()
        ridge = ridge.clamp(1e-12, 1e-3)
        space, kept = space.truncated(share * 4 ** (ridge.log2() / 2 + 0.137).floor())
        present = space.present()

        def columns(tensor: Tensor) -> Tensor:
            tensor = tensor.index_select(-1, kept)
            if present is None:
                return tensor
            return tensor * present.view(len(present), *[1] * (tensor.ndim - 2), -1)

        def statistics(given: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
            return columns(columns(given[0]).mT), columns(given[1]), given[2]

        squared = cost.squared and statistics(cost.squared)
        squared_proxy = (
            (*squared[:2], cost.ridge)
            if squared
            else cost.squared_proxy and statistics(cost.squared_proxy)
        )
        cost = replace(cost, squared=squared, squared_proxy=squared_proxy)
        if cost.hinge is not None:
            old = cost.hinge.rows
            rows = AffineMap(columns(old.matrix), old.offset, space.output_columns(self.device))
            cost = replace(cost, hinge=replace(cost.hinge, rows=rows))
        return replace(self, space=space, cost=cost)

    def element(self, index: int) -> str:
        """Words that place a problem in the batch, for an error's message."""
        if not self.batch:
            return ""
        position = tuple(map(int, np.unravel_index(self.list_origins()[index], self.batch)))
        return f" in batch element {position[0] if len(position) == 1 else position}"
