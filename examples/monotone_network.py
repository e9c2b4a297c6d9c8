"""A network whose fuel economy provably falls with a car's displacement, horsepower and weight.

The data are Auto MPG (Ramos and Donoho, 1983), as vega_datasets ships them.
"""

import lightning_runner
import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.nn.functional import softplus
from vega_datasets import local_data

import torchksos as ks

MONOTONE = ["Displacement", "Horsepower", "Weight_in_lbs"]
FREE = ["Acceleration", "Year"]
HIDDEN = 4


def load_cars():
    cars = local_data.cars().dropna()
    cars["Year"] = cars["Year"].dt.year
    table = torch.tensor(cars[[*MONOTONE, *FREE, "Miles_per_Gallon"]].to_numpy("float32"))
    return table[torch.randperm(len(table))]


class MonotoneNetwork(lightning_runner.Learner):
    """Decreasing calibrators, positive weights, increasing activations and positive weights.

    The free inputs only shift the hidden units, so they cannot turn a slope around.
    """

    learning_rate = 0.03

    def __init__(self, table, solver):
        super().__init__()
        self.register_buffer("mean", table.mean(0))
        self.register_buffer("spread", table.std(0))
        shared = {"domain": ks.Box(-3, 3), "knots": 20, "solver": solver}
        self.calibrators = ks.ShapeConstrainedFunction(
            [ks.Decreasing()], channels=len(MONOTONE), initial=lambda x: -x[:, 0], **shared
        )
        self.activations = ks.ShapeConstrainedFunction([ks.Increasing()], channels=HIDDEN, **shared)
        self.shifts = nn.Sequential(nn.Linear(len(FREE), 8), nn.Tanh(), nn.Linear(8, HIDDEN))
        self.inner = nn.Parameter(0.5 * torch.randn(len(MONOTONE), HIDDEN) - 1)
        self.outer = nn.Parameter(torch.full((HIDDEN,), -1.5))

    def forward(self, x):
        monotone, free = ((x - self.mean[:-1]) / self.spread[:-1]).split(len(MONOTONE), -1)
        hidden = self.calibrators(monotone) @ softplus(self.inner) + self.shifts(free)
        return self.mean[-1] + self.spread[-1] * self.activations(hidden) @ softplus(self.outer)

    def compute_loss(self, table):
        return (self(table[:, :-1]) - table[:, -1]).square().mean()


@torch.no_grad()
def report_results(model, test, path):
    figure, row = plt.subplots(1, 3, figsize=(11, 3.5), sharey=True, layout="constrained")
    rise, exported = -torch.inf, ks.export_model(model)
    for column, (name, axes) in enumerate(zip(MONOTONE, row)):
        # Each test car, with one input swept past the end of the data.
        values = model.mean[column] + model.spread[column] * torch.linspace(-1.8, 4, 200).double()
        cars = test[:, None, :-1].double().repeat(1, len(values), 1)
        cars[..., column] = values
        curves = exported(cars)
        rise = max(rise, curves.diff().max().item())
        axes.plot(values, curves[:20].T, color="C0", alpha=0.5, linewidth=1)
        axes.scatter(test[:20, column], test[:20, -1], s=10, color="black")
        axes.set_xlabel(name)
    row[0].set_ylabel("miles per gallon of 20 test cars")
    figure.savefig(path)
    holds = all(layer.fit().certify().holds for layer in (model.calibrators, model.activations))
    error = model.compute_loss(test.double()).item()
    print(f"test MSE {error:.2f}, greatest rise along a sweep {rise:.1e}, certified: {holds}")
    return {"error": error, "rise": rise, "certified": holds}


def main(argv=None):
    arguments = lightning_runner.parse_arguments(
        argv, "monotone_network", __doc__, epochs=15, size=274, batch_size=32
    )
    test, validation, training = load_cars().tensor_split([78, 118])
    training = training[: arguments.size]
    model = MonotoneNetwork(training, arguments.solver)
    if not lightning_runner.train_model(model, "network", (training,), (validation,), arguments):
        return None
    return report_results(model.double(), test, arguments.output)


if __name__ == "__main__":
    main()
