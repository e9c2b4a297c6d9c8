"""The coverage of 95 % confidence intervals in simulations."""

import numpy as np
import torch

import torchksos as ks

REPLICATES = 200
TRUTHS = {
    "smooth": lambda x: np.tanh(4 * x - 2),
    "flat": lambda x: 0.3 + 0 * x,
    "kinked": lambda x: 4 * np.maximum(x - 0.5, 0) - 0.5,
}
OUTCOMES = {
    "Gaussian": (ks.Squared(), lambda rng, mean: rng.normal(mean, 0.3)),
    "binary": (ks.Logistic(), lambda rng, mean: rng.binomial(1, mean)),
    "Poisson": (ks.Poisson(), lambda rng, mean: rng.poisson(mean)),
}


def measure_coverage(outcome, truth, sample_count, rng):
    """The share of (replicate, point) pairs whose interval holds the true mean."""
    loss, draw = OUTCOMES[outcome]
    layer = ks.ShapeConstrainedRegression([ks.Increasing()], loss=loss, domain=ks.Box(0, 1))
    query, hits = np.linspace(0, 1, 41), []
    expected = loss.inverse_link(torch.tensor(truth(query)))
    for _ in range(REPLICATES):
        x = rng.uniform(size=sample_count)
        y = draw(rng, loss.inverse_link(torch.tensor(truth(x))).numpy())
        lower, upper = layer(x, y).predict_interval(query).unbind(-1)
        hits.append((lower <= expected) & (expected <= upper))
    return torch.stack(hits).double().mean().item()


@torch.no_grad()
def main():
    rng = np.random.default_rng(0)
    print(f"| outcome | samples | {' | '.join(TRUTHS)} |\n|---|---|{'---|' * len(TRUTHS)}")
    for outcome in OUTCOMES:
        for sample_count in (100, 1000):
            shares = (measure_coverage(outcome, f, sample_count, rng) for f in TRUTHS.values())
            print(f"| {outcome} | {sample_count} | {' | '.join(f'{s:.1%}' for s in shares)} |")


if __name__ == "__main__":
    main()
