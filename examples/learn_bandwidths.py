"""Learn a bandwidth per input, and the ridge, by backprop from held-out rows. Simulated data."""

import lightning_runner
import matplotlib.pyplot as plt
import torch

import torchksos as ks

SQUARE = ks.Box([0, 0], [1, 1])


def simulate(rows, noise=0.1):
    """A steep step along the first input, and a gentle wave along the second."""
    x = torch.rand(rows, 2)
    return x, (12 * x[:, 0] - 6).tanh() + 0.3 * (2 * x[:, 1]).sin() + noise * torch.randn(rows)


class Smoother(lightning_runner.Learner):
    """Fits the rows that it holds. Each batch is held out from that fit, and scores it."""

    learning_rate = 0.15

    def __init__(self, x, y, solver):
        super().__init__()
        self.register_buffer("x", x)
        self.register_buffer("y", y)
        self.layer = ks.ShapeConstrainedRegression(
            [ks.Increasing(0)], kernel=ks.Gaussian([0.6, 0.6]), domain=SQUARE, solver=solver
        )

    def forward(self):
        return self.layer(self.x, self.y)

    def compute_loss(self, x, y):
        return (self()(x) - y).square().mean()


def main(argv=None):
    arguments = lightning_runner.parse_arguments(
        argv, "learn_bandwidths", __doc__, epochs=12, size=200, batch_size=100
    )
    rows, held_out, validation = (simulate(arguments.size) for _ in range(3))
    test = simulate(2000)
    model = Smoother(*rows, arguments.solver)
    with torch.no_grad():
        fits = {"before": model()}
    if not lightning_runner.train_model(model, "smoother", held_out, validation, arguments):
        return None
    with torch.no_grad():
        fits["after"] = model()

    figure, axes = plt.subplots(layout="constrained")
    axes.scatter(rows[0][:, 0], rows[1], s=8, color="gray", label="simulated rows")
    line = torch.stack([torch.linspace(0, 1, 200), torch.full((200,), 0.5)], 1)
    errors = {name: (fit(test[0]) - test[1]).square().mean().item() for name, fit in fits.items()}
    for name, fit in fits.items():
        label = f"{name}: bandwidths {fit.bandwidth[0]:.2f} and {fit.bandwidth[1]:.2f}"
        print(f"{label}, test MSE {errors[name]:.4f}, certified: {fit.certify().holds}")
        axes.plot(line[:, 0], fit(line), label=label)
    axes.set(xlabel="first input (the curves hold the second at 0.5)", ylabel="y")
    axes.legend(loc="lower right")
    figure.savefig(arguments.output)
    return errors


if __name__ == "__main__":
    main()
