"""A production function of capital and labour: increasing in each, and jointly concave.

The firms are simulated, from a Cobb-Douglas function with noise.
"""

import argparse

import torch
from matplotlib import pyplot

import torchksos as ks


def output(x):
    return 10 * x[:, 0] ** 0.3 * x[:, 1] ** 0.4


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--firms", type=int, default=80)
    parser.add_argument("--output", default="production.png")
    arguments = parser.parse_args(argv)
    generator = torch.Generator().manual_seed(0)
    x = 1 + 9 * torch.rand(arguments.firms, 2, generator=generator, dtype=torch.float64)
    y = output(x) + 4 * torch.randn(arguments.firms, generator=generator)

    domain = ks.Box([1, 1], [10, 10])
    grid = domain.points(40**2)
    laws = [ks.Increasing(0), ks.Increasing(1), ks.Concave()]
    figure, axes = pyplot.subplots(1, 2, figsize=(10, 4.6), subplot_kw={"projection": "3d"})
    errors = {}
    for ax, (title, constraints) in zip(axes, {"free": [], "constrained": laws}.items()):
        with torch.no_grad():
            fit = ks.ShapeConstrainedRegression(constraints, domain=domain)(x, y)
        errors[title] = (fit(grid) - output(grid)).square().mean().sqrt().item()
        print(f"{title}: error against the true function {errors[title]:.2f}")
        ks.plot.surface(fit, x, y, ax=ax).view_init(20, -120)
        ax.set(title=f"{title} (simulated firms)", xlabel="capital", ylabel="labour")
        ax.set(zlabel="output", zlim=(5, 55))
    figure.subplots_adjust(left=0.04, right=1, bottom=0.06, top=0.94, wspace=0.05)
    figure.savefig(arguments.output, dpi=120)
    print(fit.certify())
    return fit, errors


if __name__ == "__main__":
    main()
