"""Meta-train an encoder in front of an increasing fit, on simulated few-shot tasks.

Each task is a dose-response curve of its own, seen through 3 to 10 noisy rows. A row has four
features, from which the encoder must learn the dose.
"""

import copy

import lightning_runner
import matplotlib.pyplot as plt
import torch
from torch import nn

import torchksos as ks

SHOTS, QUERIES, NOISE = 10, 16, 0.15


def simulate(tasks):
    """Padded rows with their mask, and the queries with their true responses."""
    x = torch.randn(tasks, SHOTS + QUERIES, 4)
    dose = 0.8 * x[..., 0] - 0.5 * x[..., 1] + 0.6 * x[..., 2].tanh()
    middle, steepness, base, height = torch.rand(4, tasks, 1)
    y = base + (0.5 + height) * ((1 + 3 * steepness) * (dose - 2 * middle + 1)).sigmoid()
    y = y + NOISE * torch.randn_like(y)
    mask = torch.arange(SHOTS) < torch.randint(3, SHOTS + 1, (tasks, 1))
    return x[:, :SHOTS], y[:, :SHOTS].where(mask, torch.nan), mask, x[:, SHOTS:], y[:, SHOTS:]


class FewShot(lightning_runner.Learner):
    learning_rate = 0.03

    def __init__(self, encoder, constraints, solver):
        super().__init__()
        self.encoder = encoder
        self.head = ks.ShapeConstrainedRegression(
            constraints, domain=ks.Box(0, 1), kernel=ks.Gaussian(0.3), ridge=0.01, solver=solver
        )

    def forward(self, x, y, mask):
        return self.head(self.encoder(x), y, mask=mask)

    def compute_loss(self, x, y, mask, queries, responses):
        return (self(x, y, mask)(self.encoder(queries)) - responses).square().mean()


@torch.no_grad()
def plot_tasks(models, tasks, path):
    figure, grid = plt.subplots(2, 4, figsize=(11, 5), sharey="col", layout="constrained")
    x, y, mask, queries, responses = (tensor[:4] for tensor in tasks)
    codes = torch.linspace(0, 1, 100)
    for row, (name, model) in zip(grid, models.items()):
        for task, (axes, fit) in enumerate(zip(row, model(x, y, mask))):
            axes.scatter(model.encoder(queries[task]), responses[task], s=8, c="gray", label="test")
            axes.scatter(model.encoder(x[task]), y[task], color="black", label="given")
            axes.plot(codes, fit(codes))
        row[0].set_ylabel(name)
    grid[0, 0].legend()
    figure.supxlabel("the encoder's dose, in four simulated tasks")
    figure.savefig(path)


def main(argv=None):
    arguments = lightning_runner.parse_arguments(
        argv, "few_shot", __doc__, epochs=10, size=512, batch_size=16
    )
    size = arguments.size
    training, validation, test = map(simulate, (size, 1 + size // 8, size))
    encoder = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1), nn.Sigmoid())
    models = {
        name: FewShot(copy.deepcopy(encoder), constraints, arguments.solver)
        for name, constraints in (("increasing", [ks.Increasing()]), ("unconstrained", []))
    }
    for name, model in models.items():
        is_main_process = lightning_runner.train_model(model, name, training, validation, arguments)
    if not is_main_process:
        return None

    with torch.no_grad():
        errors = {name: model.compute_loss(*test).item() for name, model in models.items()}
    for name, error in errors.items():
        print(f"{name}: MSE {error:.4f} on {size} new tasks, of which {NOISE**2:.4f} is noise")
    plot_tasks(models, test, arguments.output)
    return errors


if __name__ == "__main__":
    main()
