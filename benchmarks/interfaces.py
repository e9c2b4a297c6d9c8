"""Every feature through the interfaces that users call, each size in a new process."""

import logging
import time
import warnings

import torch
from timing import in_new_process, print_table, seconds
from workloads import LEVELS, monotone, rising, step

import torchksos as ks

Layer = ks.ShapeConstrainedRegression


def build_regression(*shapes, inputs=1, **options):
    return lambda rows: step(Layer(shapes, **options), *rising(rows, inputs=inputs, seed=11))


def build_field(rows):
    x, _ = rising(rows, inputs=2)
    layer = Layer([ks.Invariant(ks.Box(0, 1))], outputs=2)
    return step(layer, x, x * (1 - x - 0.3 * x.flip(1)) + 0.05 * torch.randn_like(x))


def build_tuning(rows):
    return lambda: ks.tune(monotone(), *rising(rows), device="cpu", progress=False)


def build_estimator(rows):
    from torchksos.sklearn import ShapeConstrainedRegressor

    x, y = (tensor.numpy() for tensor in rising(rows, inputs=5))
    return lambda: ShapeConstrainedRegressor(monotonic_cst=[1] * 5, device="cpu").fit(x, y)


def build_lightning_run(tasks):
    import lightning

    class Tasks(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.head = monotone()

        def training_step(self, batch):
            x, y = batch
            return (self.head(x[:, :30], y[:, :30])(x[:, 30:]) - y[:, 30:]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    batches = torch.utils.data.DataLoader([rising(tasks, 40, seed=i) for i in range(10)], None)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    quiet |= {"enable_model_summary": False, "accelerator": "cpu"}
    return lambda: lightning.Trainer(max_epochs=1, **quiet).fit(Tasks(), batches)


def build_optimiser_step(module, *inputs):
    optimiser = torch.optim.Adam(module.parameters(), 0.05)

    def run_step():
        optimiser.zero_grad()
        (module(*inputs) - (2 * inputs[0]).sin()).square().mean().backward()
        optimiser.step()

    return run_step


def build_function(channels):
    link = ks.ShapeConstrainedFunction([ks.Increasing()], ks.Box(-3, 3), channels)
    return build_optimiser_step(link, torch.randn(256, channels))


def build_conditional(rows):
    curves = ks.ConditionalShapeConstrainedFunction([ks.Increasing()], ks.Box(0, 1), 5)
    return build_optimiser_step(curves, torch.rand(rows, 9), torch.randn(rows, 5))


def build_logistic(rows):
    x, y = rising(rows)
    return step(monotone(loss=ks.Logistic()), x, torch.bernoulli((3 * y - 1.5).sigmoid()))


def build_prediction(rows):
    module, x = monotone()(*rising(200)).to_module(), torch.rand(rows)
    return lambda: module(x)


def build_certificate(inputs):
    return monotone(inputs)(*rising(400, inputs=inputs)).certify


def build_minimum(rows):
    x, y = rising(rows, inputs=2)
    return lambda: ks.GlobalMinimum()(x, (x - 0.4).square().sum(1))


def build_transport(rows):
    x, y = torch.randn(rows, 2, requires_grad=True), 2 * torch.randn(rows, 2) + 1
    return lambda: ks.OptimalTransport()(x, y).cost.backward()


def build_density(rows):
    x = torch.randn(rows, 2)
    return lambda: ks.SumOfSquaresDensity()(x)


ROWS = (300, 3000)
WORKS = {
    "increasing and concave": (build_regression(ks.Increasing(), ks.Concave()), ROWS),
    "Matérn 5/2": (build_regression(ks.Increasing(), kernel=ks.Matern()), ROWS),
    "Huber": (build_regression(ks.Increasing(), loss=ks.Huber(0.1)), ROWS),
    "logistic": (build_logistic, ROWS),
    "5 quantiles": (build_regression(ks.Increasing(), loss=ks.Pinball(LEVELS)), ROWS),
    "Sampled": (build_regression(ks.Increasing(), method=ks.Sampled()), ROWS),
    "KSoS": (build_regression(ks.Increasing(), method=ks.KSoS()), ROWS),
    "jointly convex, 2 inputs": (build_regression(ks.Convex(), inputs=2), ROWS),
    "increasing, 3 inputs": (build_regression(ks.Increasing(0), inputs=3), ROWS),
    "additive, 20 inputs": (
        build_regression(*map(ks.Increasing, range(20)), inputs=20, kernel=ks.Additive(20)),
        ROWS,
    ),
    "invariant field": (build_field, ROWS),
    "tune": (build_tuning, ROWS),
    "estimator, 5 inputs": (build_estimator, ROWS),
    "10 Lightning steps (tasks)": (build_lightning_run, (12, 120)),
    "function layer (channels)": (build_function, (24, 240)),
    "conditional function": (build_conditional, ROWS),
    "prediction": (build_prediction, (100_000, 1_000_000)),
    "certify (inputs)": (build_certificate, (1, 3)),
    "GlobalMinimum": (build_minimum, (40, 400)),
    "OptimalTransport": (build_transport, ROWS),
    "SumOfSquaresDensity": (build_density, ROWS),
}


def time_first_and_warm_calls(name, size):
    torch.manual_seed(0)
    run = WORKS[name][0](size)
    start = time.perf_counter()
    run()
    first = time.perf_counter() - start
    return first, seconds(run, 0.4)


def main():
    def rows():
        for name, (_, sizes) in WORKS.items():
            for size in sizes:
                (first, warm), memory = in_new_process(time_first_and_warm_calls, name, size)
                yield name, size, first, warm, memory

    print_table("Interfaces", ["work", "size", "first call, s", "warm, s", "peak GB"], rows())


if __name__ == "__main__":
    main()
