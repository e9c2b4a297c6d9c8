"""A curve per sample: the conditional layers against a softplus head and a solve per sample."""

import torch
from network_peers import CumulativeSoftplus, CumulativeSoftplusSurface, build_mlp
from timing import seconds
from torch import nn

import torchksos as ks

BATCH_SIZE, PREDICTION_ROWS = 256, 500


class Quantiles:
    """The quantile function of a skewed response whose location, spread and skew vary."""

    name, context_features, metric = "quantile functions", 6, "pinball loss"
    domain, knot_count, step_count = ks.Box(0, 1), 32, 1000
    #: How many samples the solve per sample is timed on. Its cost is proportional to their number.
    timed_sample_count = 256

    def list_constraints(self):
        return [ks.Increasing()]

    def guess_curve(self, levels):
        """The normal quantiles."""
        return torch.special.ndtri(levels[:, 0].clamp(0.01, 0.99))

    def build_peer(self):
        return CumulativeSoftplus(self.context_features)

    def simulate(self, row_count, noisy=True):
        context, noise = torch.randn(row_count, self.context_features), torch.randn(row_count)
        location = context[:, 0].sin() + 0.3 * context[:, 1] * context[:, 2]
        spread, skew = 0.2 + 0.6 * context[:, 3].sigmoid(), 0.4 * context[:, 4].tanh()
        y = location + spread * (noise + skew * (noise.square() + 1).sqrt())
        return torch.rand(row_count, 16), context, y.unsqueeze(-1)

    def compute_loss(self, prediction, levels, y):
        return torch.maximum(levels * (y - prediction), (levels - 1) * (y - prediction)).mean()

    compute_metric = compute_loss


class CallPrices:
    """Call prices of a mixture of two lognormals, in strike and maturity scaled to [0, 1]."""

    name, context_features, metric = "call prices", 4, "RMSE"
    domain, knot_count, step_count = ks.Box([0, 0], [1, 1]), 64, 400
    timed_sample_count = 8

    def list_constraints(self):
        return [ks.Convex(0), ks.Decreasing(0), ks.Increasing(1), ks.NonNegative()]

    def guess_curve(self, x):
        """A rough price, which falls with the strike and grows with the maturity."""
        return 0.3 * (1 - x[:, 0]).square() + 0.1 * x[:, 1]

    def build_peer(self):
        return CumulativeSoftplusSurface(self.context_features)

    def simulate(self, row_count, noisy=True):
        context, x = 2 * torch.rand(row_count, 4) - 1, torch.rand(row_count, 16, 2)
        spot, low, high, weight = context.unsqueeze(-1).unbind(1)
        strike, maturity, spot = 0.7 + 0.6 * x[..., 0], 0.25 + 1.75 * x[..., 1], 1 + 0.1 * spot

        def price(volatility):
            total = volatility * maturity.sqrt()
            upper = (spot / strike).log() / total + total / 2
            return spot * torch.special.ndtr(upper) - strike * torch.special.ndtr(upper - total)

        y = torch.lerp(price(0.2 + 0.08 * low), price(0.45 + 0.15 * high), 0.3 + 0.2 * weight)
        return x, context, y + 0.005 * noisy * torch.randn_like(y)

    def compute_loss(self, prediction, x, y):
        return (prediction - y).square().mean()

    def compute_metric(self, prediction, x, y):
        return self.compute_loss(prediction, x, y).sqrt()


class SolvePerSample(nn.Module):
    """A network predicts targets at knots, and a regression fits a curve to each sample's."""

    def __init__(self, task):
        super().__init__()
        self.knots = task.domain.points(task.knot_count)
        self.network = build_mlp(task.context_features, len(self.knots))
        self.layer = ks.ShapeConstrainedRegression(task.list_constraints(), domain=task.domain)

    def forward(self, x, context):
        targets = self.network(context) + self.knots @ self.knots.new_tensor([-1, 1])[1 - x.ndim :]
        return self.layer(self.knots, targets)(x.view(*x.shape[:2], -1)).float()


def build_conditional(task, **options):
    return ks.ConditionalShapeConstrainedFunction(
        task.list_constraints(), task.domain, task.context_features, **options
    )


def build_from_guess(task):
    return build_conditional(task, initial=task.guess_curve)


def make_step(task, model, optimiser, batch_size=BATCH_SIZE):
    def run_step():
        x, context, y = task.simulate(batch_size)
        optimiser.zero_grad()
        task.compute_loss(model(x, context), x, y).backward()
        optimiser.step()

    return run_step


def time_solves_per_sample():
    """Per task, the seconds of a training step and of a prediction. It also runs on 0.2.0."""
    torch.set_num_threads(1)

    def measure(task):
        torch.manual_seed(0)
        model, count = SolvePerSample(task), task.timed_sample_count
        run_step = make_step(task, model, torch.optim.Adam(model.parameters(), 0.01), count)
        step_time = seconds(run_step) * BATCH_SIZE / count
        x, context, _ = task.simulate(count)
        with torch.no_grad():
            return step_time, seconds(lambda: model(x, context)) * PREDICTION_ROWS / count

    return [measure(Quantiles()), measure(CallPrices())]


def train_curves(task, build_model, learning_rate, step_count):
    """The metric on validation and on test contexts, after Adam with a cosine schedule."""
    torch.manual_seed(0)
    held_out = [task.simulate(8000, noisy=False) for _ in range(2)]
    model = build_model(task)
    optimiser = torch.optim.Adam(model.parameters(), learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, step_count)
    run_step = make_step(task, model, optimiser)
    torch.manual_seed(1)
    for _ in range(step_count):
        run_step()
        schedule.step()
    with torch.no_grad():
        return [float(task.compute_metric(model(x, c), x, y)) for x, c, y in held_out]


def simulate_context_task(row_count):
    """A response that increases in x, with a height and a position that depend on ten features."""
    context, x = torch.randn(row_count, 10), torch.rand(row_count, 1)
    height, position = 1 + context[:, :3].sum(1).tanh(), 0.6 * context[:, 3:6].sum(1).tanh()
    y = height * (5 * (2 * x[:, 0] - 1 - position)).tanh()
    return x, context, y + 0.1 * torch.randn(row_count)


class ConditionalLearner(nn.Module):
    def __init__(self):
        super().__init__()
        self.function = ks.ConditionalShapeConstrainedFunction([ks.Increasing()], ks.Box(0, 1), 10)

    def forward(self, support_count, query_count):
        x, context, y = simulate_context_task(query_count)
        return (self.function(x, context)[:, 0] - y).square().mean()


class MixtureLearner(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(build_mlp(10, 8), nn.Softmax(-1))
        self.head = ks.ShapeConstrainedRegression(
            [ks.Increasing()], domain=ks.Box(0, 1), components=8
        )

    def forward(self, support_count, query_count):
        x, context, y = simulate_context_task(support_count)
        fit = self.head(x, y, mixture=self.encoder(context))
        x, context, y = simulate_context_task(query_count)
        return (fit(x, mixture=self.encoder(context)) - y).square().mean()


def train_on_context_task(learner_class, seed):
    """The test RMSE after 300 steps of Adam at 0.01. The noise is 0.1."""
    torch.manual_seed(seed)
    learner = learner_class()
    optimiser = torch.optim.Adam(learner.parameters(), 0.01)
    for _ in range(300):
        optimiser.zero_grad()
        learner(256, 256).backward()
        optimiser.step()
    with torch.no_grad():
        return float(learner(3000, 2000).sqrt())
