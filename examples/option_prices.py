"""A network that predicts one curve of call prices per market, free of arbitrage in the strike.

The prices are simulated: Black-Scholes, with noise. Each curve is convex, falls no faster than the
market's discount factor, and lies between max(spot - discount · strike, 0) and the spot. In units
of the spot, and as functions of discount · strike / spot, all markets have the same bounds.
"""

import lightning_runner
import matplotlib.pyplot as plt
import torch
from torch import nn

import torchksos as ks

STRIKES = torch.linspace(0.5, 1.5, 17)
MIN_MONEYNESS, MAX_MONEYNESS = 0.35, 1.9


def simulate(count, noise=0.005):
    """Markets `(count, 3)` of spot, discount factor and total volatility, and their prices."""
    markets = torch.tensor([0.8, 0.9, 0.1]) + torch.tensor([0.4, 0.1, 0.4]) * torch.rand(count, 3)
    spot, discount, volatility = markets.unsqueeze(-1).unbind(1)
    upper = (spot / (discount * STRIKES)).log() / volatility + volatility / 2
    exercised = torch.special.ndtr(upper - volatility)
    prices = spot * torch.special.ndtr(upper) - discount * STRIKES * exercised
    return markets, prices + noise * torch.randn_like(prices)


def standardise_markets(markets):
    return (markets - markets.new_tensor([1.0, 0.95, 0.3])) / 0.2


class PriceModel(lightning_runner.Learner):
    decay = 0.8

    def compute_loss(self, markets, prices):
        return (self(markets) - prices).square().mean()


class Plain(PriceModel):
    """Predicts the prices at the quoted strikes."""

    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(
            nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, len(STRIKES))
        )

    def forward(self, markets):
        return 0.2 * self.network(standardise_markets(markets)) + 0.2


class Constrained(PriceModel):
    """Predicts the prices at any strikes."""

    def __init__(self, solver):
        super().__init__()
        constraints = [
            ks.Convex(),
            ks.Decreasing(min_slope=-1),
            ks.Bounded(0, 1),
            # With that least slope, this keeps the curve above 1 - moneyness.
            ks.Bounded(1 - MIN_MONEYNESS, region=ks.Box(MIN_MONEYNESS, MIN_MONEYNESS)),
        ]
        self.curve = ks.ConditionalShapeConstrainedFunction(
            constraints,
            ks.Box(MIN_MONEYNESS, MAX_MONEYNESS),
            context_features=3,
            initial=lambda moneyness: (1 - moneyness[:, 0]).relu(),
            solver=solver,
        )

    def forward(self, markets, strikes=STRIKES):
        spot, discount, _ = markets.to(strikes.dtype).unsqueeze(-1).unbind(1)
        moneyness = discount * strikes.to(markets.device) / spot
        return spot * self.curve(moneyness, standardise_markets(markets))


def measure_arbitrage(markets, strikes, prices):
    """By how much each market's worst price, spread or butterfly breaks its bound."""
    spot, discount, _ = markets.double().unsqueeze(-1).unbind(1)
    margins = [
        prices - (spot - discount * strikes).clamp_min(0),
        spot - prices,
        -prices.diff(),
        prices.diff() + discount * strikes.diff(),
        prices.diff(n=2),
    ]
    return (-torch.cat(margins, 1)).amax(1).clamp_min(0)


@torch.no_grad()
def report_results(constrained, plain, markets, prices, path):
    dense = torch.linspace(0.5, 1.5, 16 * 25 + 1, dtype=torch.float64)
    curves = {
        "constrained": (dense, constrained(markets, dense), constrained(markets)),
        "plain": (STRIKES.double(), plain(markets).double(), plain(markets)),
    }
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    violations = {}
    for colour, (name, (strikes, values, quoted)) in zip(("C0", "C1"), curves.items()):
        worst = measure_arbitrage(markets, strikes, values)
        violations[name] = int((worst > 1e-9).sum())
        print(
            f"{name}: RMSE {(quoted - prices).square().mean().sqrt():.4f}, arbitrage in "
            f"{violations[name]} of {len(markets)} markets, at most {worst.max():.1e}"
        )
        left.plot(strikes, values[:3].T, color=colour)[0].set_label(name)
        right.plot(strikes[1:-1], values[:3].diff(n=2).T / strikes.diff()[0] ** 2, color=colour)
    print(f"certified for every market: {constrained.curve.fit().certify().holds}")
    left.set(xlabel="strike", ylabel="call price", title="three simulated markets")
    right.set(xlabel="strike", ylabel="second derivative", title="below zero is an arbitrage")
    right.axhline(0, color="black", linewidth=0.5)
    left.legend()
    figure.savefig(path)
    return violations


def main(argv=None):
    arguments = lightning_runner.parse_arguments(
        argv, "option_prices", __doc__, epochs=10, size=256, batch_size=8
    )
    size = arguments.size
    training, validation, test = simulate(size), simulate(1 + size // 16), simulate(size, noise=0)
    models = {"constrained": Constrained(arguments.solver), "plain": Plain()}
    for name, model in models.items():
        is_main_process = lightning_runner.train_model(model, name, training, validation, arguments)
    return report_results(*models.values(), *test, arguments.output) if is_main_process else None


if __name__ == "__main__":
    main()
