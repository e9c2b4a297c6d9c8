"""PyTorch layers for kernel regression whose shape provably holds."""

import importlib.metadata
import typing

from torchksos import plot
from torchksos.constraints.base import Affine, Constraint, Equality
from torchksos.constraints.coefficients import BoundedFunction, Piecewise, PolynomialFunction
from torchksos.constraints.conditions import Term
from torchksos.constraints.control import BoundedControl
from torchksos.constraints.invariance import Invariant
from torchksos.constraints.orders import (
    AlternatingMonotone,
    MajorisationMonotone,
    NMonotone,
    Submodular,
    Supermodular,
)
from torchksos.constraints.shapes import (
    Bounded,
    Concave,
    Convex,
    Decreasing,
    Increasing,
    Interpolates,
    NonCrossing,
    NonNegative,
)
from torchksos.constraints.system import AffineSystem, InterceptBounds
from torchksos.domains.ball import Ball
from torchksos.domains.box import Box
from torchksos.domains.polytope import Polytope
from torchksos.errors import (
    CoveringError,
    Error,
    EstimateError,
    InfeasibleError,
    OutsideDomainError,
    SolverError,
    TooLargeError,
    UnboundedError,
    UnsupportedError,
)
from torchksos.features.warp import Warp
from torchksos.fits.certificate import Certificate, Report
from torchksos.fits.fit import Fit
from torchksos.fits.fitted import FittedFunction
from torchksos.fits.summary import Plan
from torchksos.kernels.additive import Additive
from torchksos.kernels.base import Kernel, Scaled, Sum
from torchksos.kernels.control import Controllability
from torchksos.kernels.dot_product import Exponential, Polynomial
from torchksos.kernels.fields import CurlFree, DivergenceFree
from torchksos.kernels.radial import Cauchy, Gaussian, Laplace, Matern
from torchksos.kernels.symmetric import Even, Odd
from torchksos.kernels.table import TableKernel
from torchksos.layers.conditional import ConditionalShapeConstrainedFunction
from torchksos.layers.export import export_model
from torchksos.layers.function import ShapeConstrainedFunction
from torchksos.layers.minimise import Search, minimise
from torchksos.layers.minimum import GlobalMinimum, Minimum
from torchksos.layers.regression import ShapeConstrainedRegression
from torchksos.layers.sharded import ShardedRegression
from torchksos.layers.squares_density import SumOfSquaresDensity
from torchksos.layers.squares_model import SquaresFit
from torchksos.layers.squares_regression import SumOfSquaresRegression
from torchksos.layers.transport import OptimalTransport, Transport
from torchksos.objectives.likelihoods import Gamma, Likelihood, Logistic, Poisson, Tweedie
from torchksos.objectives.losses import Huber, Pinball, Squared
from torchksos.planning.ksos import KSoS
from torchksos.planning.sampled import Sampled
from torchksos.planning.soc import SOC
from torchksos.solvers import AutoSolver, CvxpyLayersSolver, Status, TorchSolver
from torchksos.storage.loading import load
from torchksos.storage.records import restore
from torchksos.storage.types import register_public_types as _register_public_types
from torchksos.sum_of_squares import SumOfSquares
from torchksos.tuning import Tuning, tune
from torchksos.tuning.table import TableTuning, tune_table

__all__ = [
    "Additive",
    "Affine",
    "AffineSystem",
    "AlternatingMonotone",
    "AutoSolver",
    "Ball",
    "Bounded",
    "BoundedControl",
    "BoundedFunction",
    "Box",
    "Cauchy",
    "Certificate",
    "Concave",
    "ConditionalShapeConstrainedFunction",
    "Constraint",
    "Controllability",
    "Convex",
    "CoveringError",
    "CurlFree",
    "CvxpyLayersSolver",
    "Decreasing",
    "DivergenceFree",
    "Equality",
    "Error",
    "EstimateError",
    "Even",
    "Exponential",
    "Fit",
    "FittedFunction",
    "Gamma",
    "Gaussian",
    "GlobalMinimum",
    "Huber",
    "Increasing",
    "InfeasibleError",
    "InterceptBounds",
    "Interpolates",
    "Invariant",
    "KSoS",
    "Kernel",
    "Laplace",
    "Likelihood",
    "Logistic",
    "MajorisationMonotone",
    "Matern",
    "Minimum",
    "NMonotone",
    "NonCrossing",
    "NonNegative",
    "Odd",
    "OptimalTransport",
    "OutsideDomainError",
    "Piecewise",
    "Pinball",
    "Plan",
    "Poisson",
    "Polynomial",
    "PolynomialFunction",
    "Polytope",
    "Report",
    "SOC",
    "Sampled",
    "Scaled",
    "Search",
    "ShapeConstrainedFunction",
    "ShapeConstrainedRegression",
    "ShardedRegression",
    "SolverError",
    "Squared",
    "SquaresFit",
    "Status",
    "Submodular",
    "Sum",
    "SumOfSquares",
    "SumOfSquaresDensity",
    "SumOfSquaresRegression",
    "Supermodular",
    "TableKernel",
    "TableTuning",
    "Term",
    "TooLargeError",
    "TorchSolver",
    "Transport",
    "Tuning",
    "Tweedie",
    "UnboundedError",
    "UnsupportedError",
    "Warp",
    "export_model",
    "load",
    "minimise",
    "plot",
    "restore",
    "tune",
    "tune_table",
]

_register_public_types({name: globals()[name] for name in __all__})


def __getattr__(name: str) -> typing.Any:
    # scikit-learn and Lightning are slow to import, so these modules load on first use.
    if name in ("sklearn", "lightning"):
        return importlib.import_module(f"torchksos.{name}")
    if name == "__version__":
        return importlib.metadata.version(__name__)
    raise AttributeError(f"module 'torchksos' has no attribute {name!r}")
