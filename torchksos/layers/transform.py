"""A monotone function as a transform of `torch.distributions`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Transform, constraints


class MonotoneTransform(Transform):
    """An elementwise transform that calls a module, and so follows its parameters in training.

    Args:
        function: From x to y.
        inverse: From y to x.
        derivative: From x to dy/dx.
        sign: 1 if the function increases, and -1 if it decreases.
    """

    domain = constraints.real
    codomain = constraints.real
    bijective = True

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        inverse: Callable[[Tensor], Tensor],
        derivative: Callable[[Tensor], Tensor],
        sign: int,
    ) -> None:
        super().__init__()
        self._function, self._inverse_function = function, inverse
        self._derivative, self._sign = derivative, sign

    @property
    def sign(self) -> int:
        return self._sign

    def _call(self, x: Tensor) -> Tensor:
        return self._function(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._inverse_function(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        # On a flat part, rounding can give the slope either sign.
        slope = self._sign * self._derivative(x)
        return slope.clamp_min(torch.finfo(slope.dtype).tiny).log()
