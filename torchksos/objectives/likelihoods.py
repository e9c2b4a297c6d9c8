"""Smooth convex losses of a prediction on the scale of a link function."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchksos.errors import UnsupportedError
from torchksos.objectives.losses import Huber, Loss, Pinball, Squared


class Likelihood(Loss):
    """A smooth, strictly convex, non-negative loss, which is minimised by Newton steps.

    To add a loss, subclass it and write `forward`; autograd supplies the derivatives. Write
    `link` and `inverse_link` if the mean of y is not the prediction itself. The built-in
    likelihoods are unit deviances: twice the negative log-likelihood, and zero for a perfect fit.

    Example:
        >>> class PseudoHuber(Likelihood):
        ...     def forward(self, prediction, y):
        ...         return 2 * (1 + (y - prediction).square()).sqrt() - 2
        >>> gradient, hessian = PseudoHuber().gradient_hessian(torch.zeros(1), torch.zeros(1))
        >>> hessian.item()
        2.0
    """

    #: The valid targets, in words.
    support = "finite"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A parent's closed-form derivatives are not those of an overridden `forward`.
        if "forward" in vars(cls) and "gradient_hessian" not in vars(cls):
            cls.gradient_hessian = Likelihood.gradient_hessian  # type: ignore[method-assign]

    def gradient_hessian(self, prediction: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The first and second derivatives of each entry's loss in `prediction`."""
        needs_grad = torch.is_grad_enabled()
        with torch.enable_grad():
            prediction = prediction + torch.zeros_like(y).requires_grad_()
            total = self(prediction, y).sum()
            (gradient,) = torch.autograd.grad(total, prediction, create_graph=True)
            total = (gradient + 0 * prediction).sum()
            (hessian,) = torch.autograd.grad(total, prediction, create_graph=True)
        return (gradient, hessian) if needs_grad else (gradient.detach(), hessian.detach())

    def link(self, mean: Tensor) -> Tensor:
        """The prediction that has this mean."""
        return mean

    def is_supported(self, y: Tensor) -> Tensor:
        """Which entries of y are valid targets."""
        return y.isfinite()


class Logistic(Likelihood):
    """The binomial deviance of logits: for a 0/1 y, twice the log loss.

    y may also be a proportion, with the number of trials as its weight.

    Example:
        >>> Logistic()(torch.zeros(1), torch.ones(1))  # 2 log 2
        tensor([1.3863])
    """

    support = "between 0 and 1"

    def forward(self, prediction: Tensor, y: Tensor) -> Tensor:
        log_likelihood = y * logsigmoid(prediction) + (1 - y) * logsigmoid(-prediction)
        return 2 * (_multiply_by_log(y) + _multiply_by_log(1 - y) - log_likelihood)

    def gradient_hessian(self, prediction: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        # `1 - mean` would round to zero for large logits.
        mean, complement = prediction.sigmoid(), (-prediction).sigmoid()
        return 2 * ((1 - y) * mean - y * complement), 2 * mean * complement

    def link(self, mean: Tensor) -> Tensor:
        return mean.logit()

    def inverse_link(self, prediction: Tensor) -> Tensor:
        return prediction.sigmoid()

    def is_supported(self, y: Tensor) -> Tensor:
        return (y >= 0) & (y <= 1)


class Tweedie(Likelihood):
    """The deviance of a y whose variance is proportional to `mean ** power`, with a log link.

    Args:
        power: From 1 (Poisson) to 2 (gamma), the range in which the deviance is convex in the log
            of the mean. Between them, y is continuous with a point mass at zero.

    Example:
        >>> Tweedie(1.5)(torch.zeros(2), torch.tensor([0.0, 1.0]))
        tensor([4., 0.])
    """

    def __init__(self, power: float = 1.5) -> None:
        super().__init__()
        if not 1 <= power <= 2:
            raise ValueError(f"power must be between 1 and 2, not {power}.")
        self.variance_power = float(power)
        self.support = "positive" if power == 2 else "non-negative"

    def forward(self, prediction: Tensor, y: Tensor) -> Tensor:
        a, b = 1 - self.variance_power, 2 - self.variance_power
        if math.isclose(a, 0, abs_tol=1e-9):
            return 2 * (_multiply_by_log(y) - y * prediction - y + prediction.exp())
        if math.isclose(b, 0, abs_tol=1e-9):
            return 2 * (prediction - y.log() + y * (-prediction).exp() - 1)
        saturated = y.where(y > 0, 1) ** b * (y > 0) / (a * b)
        return 2 * (saturated - y * (a * prediction).exp() / a + (b * prediction).exp() / b)

    def gradient_hessian(self, prediction: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        a, b = 1 - self.variance_power, 2 - self.variance_power
        observed, expected = y * (a * prediction).exp(), (b * prediction).exp()
        return 2 * (expected - observed), 2 * (b * expected - a * observed)

    def link(self, mean: Tensor) -> Tensor:
        return mean.log()

    def inverse_link(self, prediction: Tensor) -> Tensor:
        return prediction.exp()

    def is_supported(self, y: Tensor) -> Tensor:
        return y > 0 if self.variance_power == 2 else y >= 0

    def extra_repr(self) -> str:
        return f"power={self.variance_power}" if type(self) is Tweedie else ""


class Poisson(Tweedie):
    """The Poisson deviance of counts or rates, with a log link. `offset=` takes log exposures.

    Example:
        >>> Poisson()(torch.zeros(2), torch.tensor([0.0, 1.0]))
        tensor([2., 0.])
    """

    def __init__(self) -> None:
        super().__init__(1.0)


class Gamma(Tweedie):
    """The gamma deviance of a positive y with a constant relative error, with a log link.

    Example:
        >>> Gamma()(torch.zeros(1), torch.ones(1))
        tensor([0.])
    """

    def __init__(self) -> None:
        super().__init__(2.0)


def _multiply_by_log(y: Tensor) -> Tensor:
    """`y log y`, with a finite gradient at zero."""
    return y * y.where(y > 0, 1).log()


def validate_loss(loss: Loss) -> None:
    """Refuse a loss whose `forward` is not what a fit would minimise."""
    if isinstance(loss, Likelihood) and type(loss).forward is not Loss.forward:
        return
    if type(loss).forward not in (Squared.forward, Huber.forward, Pinball.forward):
        raise UnsupportedError(
            f"The loss {type(loss).__name__} is not supported. Use Squared(), Huber(delta), "
            "Pinball(levels), Logistic(), Poisson(), Gamma() or Tweedie(power), or subclass "
            "Likelihood and write forward."
        )
