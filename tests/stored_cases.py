"""An object of every stored kind, and what is observed of it. Release 0.2.0 runs this too."""

import lightning
import numpy as np
import pandas as pd
import torch

import torchksos as ks
from torchksos.sklearn import ShapeConstrainedQuantileRegressor, ShapeConstrainedRegressor

Layer = ks.ShapeConstrainedRegression
LINE, SQUARE = ks.Box(0, 1), ks.Box([0, 0], [1, 1])
X = torch.linspace(0, 1, 12, dtype=torch.float64)
Y = X + 0.3 * (9 * X).sin()
X2 = SQUARE.points(14)
Y2 = X2[:, 0] + 0.3 * (5 * X2[:, 1]).sin()
FIELD = torch.stack([X2[:, 1] - X2[:, 0] ** 2, 0.4 - X2[:, 0]], 1)
FRAME = pd.DataFrame(X2.numpy(), columns=["area", "age"])


class RationalQuadratic(ks.Kernel):
    def __init__(self, bandwidth=None, alpha=2.0):
        super().__init__(bandwidth)
        self.alpha = alpha

    def evaluate(self, u, v):
        return (1 + (u - v).square().sum(-1) / (2 * self.alpha)) ** -self.alpha


class SlopeLimit(ks.Constraint):
    def conditions(self, signature):
        return self.between(signature, signature.order(0), -1.0, 1.0)


class Calibrator(lightning.LightningModule):
    def __init__(self, constraints, kernel, domain):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.layer = Layer(constraints, kernel=kernel, domain=domain)
        self.link = ks.ShapeConstrainedFunction(constraints, domain)

    def forward(self, x):
        return self.link(self.layer(X, Y)(x))

    def training_step(self, batch, batch_index):
        return self(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def train_calibrator(path):
    constraints = [ks.Increasing(region=LINE), ks.Bounded(upper=0.9)]
    model = Calibrator(constraints, ks.Gaussian(0.3) + 2 * ks.Polynomial(2), ks.Box(-0.5, 1.5))
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        max_steps=2, accelerator="cpu", enable_model_summary=False, **options
    )
    trainer.fit(model, torch.utils.data.DataLoader([(X,)], batch_size=None))
    trainer.save_checkpoint(path)
    return model


def evaluate_floor(x):
    return 0.2 * x[..., 0].sin()


def bound_floor(order, lower, upper):
    return 0.2


def define_curve(constraints=(), x=X, y=Y, **options):
    options = {"kernel": ks.Gaussian(0.5), "ridge": 1e-3, "solver": "torch", **options}
    return Layer(constraints, **options), (x, y), {}


def define_surface(constraints=(), y=Y2, **options):
    return define_curve(constraints, X2, y, **{"kernel": ks.Polynomial(2), **options})


def define_field(constraints=(), **options):
    return define_surface(constraints, FIELD, outputs=2, **options)


def define_control():
    cart = ks.Controllability([[0, 1], [0, 0]], [0, 1], pieces=3)
    constraints = [ks.Interpolates(1.0, [[1.0, 0.0]]), ks.BoundedControl(cart, -5.0, 5.0)]
    return Layer(constraints, outputs=2, kernel=cart, solver="torch"), (), {"domain": LINE}


def make_parameter(value):
    return torch.nn.Parameter(torch.tensor(value, dtype=torch.float64))


#: By name, a function that returns a regression layer and the arguments of its call.
REGRESSIONS = {
    "default": lambda: (Layer([ks.Increasing(), ks.Bounded(upper=0.9)]), (X, Y), {}),
    "parameters": lambda: define_curve(
        [ks.Increasing(min_slope=make_parameter(0.1)), ks.Bounded(upper=make_parameter(0.9))],
        kernel=make_parameter(2.0) * ks.Cauchy(make_parameter(1.0)),
        intercept_ridge=0.01,
        warm_start=True,
        solver=ks.TorchSolver(150),
    ),
    "matern quantiles": lambda: define_curve(
        [ks.Concave()], kernel=ks.Matern(3.5, 1.0), loss=ks.Pinball([0.3, 0.7])
    ),
    "laplace huber": lambda: define_curve(
        [ks.NonNegative()], kernel=ks.Laplace(1.0), loss=ks.Huber(0.1), outside="clamp"
    ),
    "median": lambda: define_curve(
        [ks.Decreasing(), ks.Convex()], y=(1 - Y) ** 2, loss=ks.Pinball(0.5), learn=False
    ),
    "sum": lambda: define_curve(
        [ks.NMonotone(3), SlopeLimit()],
        kernel=ks.Exponential() + 2 * ks.Polynomial(2, offset=0.5),
        method=ks.SOC(degree=4, cells=4),
        solver=ks.CvxpyLayersSolver(),
    ),
    "odd": lambda: define_curve([ks.Increasing()], kernel=ks.Odd(ks.Gaussian(0.5), centre=0.1)),
    "even": lambda: define_curve(kernel=ks.Even(ks.Gaussian(0.5), input=0), intercept=False),
    "user kernel": lambda: define_curve(
        [ks.Increasing()], kernel=RationalQuadratic(0.6, 3.0), method=ks.Sampled(X[::2])
    ),
    "alternating": lambda: define_curve([ks.AlternatingMonotone(2)], y=(-3 * Y).exp()),
    "varying bounds": lambda: define_curve(
        [
            ks.Bounded(ks.PolynomialFunction([0.1, make_parameter(0.2)])),
            ks.Bounded(upper=ks.Piecewise([0.5], [0.6, 1.0])),
            ks.Bounded(ks.BoundedFunction(evaluate_floor, bound_floor), region=ks.Box(0, 0.5)),
        ]
    ),
    "affine": lambda: define_curve(
        [
            ks.Affine([ks.Term(1.0, 1), ks.Term(torch.tensor(0.5))], 0.1),
            ks.Equality([ks.Term(order=1)], [0.5], -0.3),
            ks.InterceptBounds(upper=0.4),
        ]
    ),
    "system": lambda: define_curve(
        [
            ks.AffineSystem([[-1.0, 1.0]], {0: 1.0, 1: 0.1}, ks.PolynomialFunction([0.1, 0.1])),
            ks.NonCrossing(0.05),
        ],
        y=torch.stack([Y, 1 - Y], 1),
        outputs=2,
    ),
    "ksos": lambda: define_curve([ks.Increasing()], method=ks.KSoS(8, margin=0.01)),
    "batch": lambda: define_curve(
        [ks.Increasing(), ks.Bounded(upper=torch.tensor([0.7, 0.9]))], y=torch.stack([Y, Y**2])
    ),
    "masked failure": lambda: define_curve(
        [ks.Bounded(0.2, torch.tensor([0.9, 0.1]))], on_failure="mask"
    ),
    "orders": lambda: define_surface([ks.Supermodular(), ks.MajorisationMonotone()]),
    "submodular": lambda: define_surface([ks.Submodular()], solver=ks.AutoSolver(1e3)),
    "radial matern": lambda: define_curve(
        x=torch.cat([X2, X2.flip(0)], 1), y=Y2, kernel=ks.Matern(1.5, 1.0)
    ),
    "additive table": lambda: define_curve(
        [ks.Increasing(0)], FRAME, Y2, kernel=ks.Additive(2, ks.Gaussian(0.6))
    ),
    "curl-free": lambda: define_field(kernel=ks.CurlFree(ks.Gaussian(3.0))),
    "divergence-free": lambda: define_field(kernel=ks.DivergenceFree(ks.Gaussian(3.0))),
    "invariant box": lambda: define_field([ks.Invariant(SQUARE)]),
    "invariant ball": lambda: define_field(
        [ks.Invariant(ks.Ball([0.5, 0.5], 0.3))], method=ks.Sampled(8)
    ),
    "invariant polytope": lambda: define_field(
        [ks.Invariant(ks.Polytope([[-1, 0], [0, -1], [1, 1]], [0, 0, 1]))], method=ks.KSoS(9)
    ),
    "control": define_control,
}

#: By name, a function that returns a sum-of-squares layer and the arguments of its call.
SQUARES = {
    "regression": lambda: (ks.SumOfSquaresRegression(centres=4, solver="torch"), (X, Y)),
    "density": lambda: (ks.SumOfSquaresDensity(centres=4, solver="torch"), (Y,)),
    "minimum": lambda: (ks.GlobalMinimum(solver="torch"), (X, (X - 0.3) ** 2)),
    "transport": lambda: (ks.OptimalTransport(20, solver="torch"), (X, 2 * X + 1)),
}

ESTIMATORS = {
    "regressor": lambda: ShapeConstrainedRegressor(
        {"area": "increasing"}, kernel="additive", interactions=None, folds=2, device="cpu"
    ).fit(FRAME, Y2.numpy()),
    "quantiles": lambda: ShapeConstrainedQuantileRegressor(
        monotonic_cst=np.array([1]), quantile=[0.3, 0.7], tune=False, device="cpu"
    ).fit(X[:, None].numpy(), Y.numpy()),
}


def perturb_parameters(layer):
    """Stands in for training, so that a lost parameter changes the predictions."""
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            if name.endswith("theta"):
                parameter += 0.1
    return layer


def make_query(fit):
    """Points of the domain, and beyond it where the fit has an extension."""
    domain = fit.domain
    inside = domain.points(7)
    query = torch.cat([inside, inside + 0.05 * (domain.upper - domain.lower)])
    try:
        fit(query)
    except ks.OutsideDomainError:
        return inside
    return query


def observe_fit(fit, query):
    names = ("objective", "norm", "ridge", "bandwidth", "intercept", "ok")
    observed = {name: getattr(fit, name) for name in names}
    observed |= {
        "values": fit(query),
        "slopes": fit.derivative(query, [1] + [0] * len(query.T[1:])),
    }
    for index, function in enumerate(fit.squares):
        observed[f"squares {index}"] = function(query)
    if fit.squares and fit.domain.inputs == 1:
        observed["sigma"] = fit.squares[0].sigma()
    return {name: value.detach().clone() for name, value in observed.items()}


@torch.no_grad()
def observe_squares(result):
    if isinstance(result, ks.Minimum):
        return [result.value.clone(), result.point.clone(), result.excess(X)]
    if isinstance(result, ks.Transport):
        return [result.cost.clone(), result.u(X), result.v(X), result.map(X)]
    return [result(X)]


def predict_rows(estimator):
    rows = FRAME if estimator.n_features_in_ == 2 else X[:, None].numpy()
    return torch.from_numpy(estimator.predict(rows))


def make_network():
    function = ks.ShapeConstrainedFunction([ks.Increasing()], LINE, channels=2, knots=8)
    return perturb_parameters(torch.nn.Sequential(torch.nn.Identity(), function))
