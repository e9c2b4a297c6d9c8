"""Trains a linear generator with the transport cost as its loss, on simulated samples."""

import argparse

import matplotlib.pyplot as plt
import torch

import torchksos as ks


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--output", default="optimal_transport.png")
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    noise = torch.randn(500, 2)
    data = torch.randn(500, 2) @ torch.tensor([[1.5, 0.8], [0.0, 0.5]]) + torch.tensor([6.0, 1.0])
    generator, layer = torch.nn.Linear(2, 2), ks.OptimalTransport()
    initial_sample = generator(noise).detach()
    initial_transport = layer(initial_sample, data)
    optimiser, costs = torch.optim.SGD(generator.parameters(), lr=0.2), []
    for step in range(options.steps):
        cost = layer(generator(noise), data).cost
        optimiser.zero_grad()
        cost.backward()
        optimiser.step()
        costs.append(cost.item())
        print(f"step {step:2}: cost {costs[-1]:.4f}")

    figure, axes = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    for panel, sample in zip(axes, (initial_sample, generator(noise).detach())):
        panel.plot(*data.T, ".", markersize=3, label="simulated data")
        panel.plot(*sample.T, ".", markersize=3, label="generated")
    arrows = initial_transport.map(initial_sample[:15]) - initial_sample[:15]
    axes[0].quiver(
        *initial_sample[:15].T, *arrows.T, angles="xy", scale_units="xy", scale=1, width=0.002
    )
    axes[0].set_title(f"Before training, with the map: cost {costs[0]:.2f}")
    axes[1].set_title(f"After {options.steps} steps")
    axes[1].legend()
    figure.savefig(options.output, dpi=120)
    return costs


if __name__ == "__main__":
    main()
