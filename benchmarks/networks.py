"""Layers in networks: python benchmarks/networks.py [section ...] [--baseline DIRECTORY].

The sections are activations, curves, context and flows, which take about five minutes together
and run by default, and tables, which takes three minutes per split.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import network_curves as curves
import network_layers as layers
import torch
from timing import print_table, seconds, spread
from torch.distributions import Normal, TransformedDistribution

import torchksos as ks

TASKS = curves.Quantiles(), curves.CallPrices()


def report_activations(arguments):
    def measure(channel_count, row_count):
        layer, *steps = layers.make_activation_steps(channel_count, row_count)
        ours, peer = (1e3 * seconds(step, 1.0, 200) for step in steps)
        binding_share = layers.measure_binding_share(layer)
        return channel_count, row_count, binding_share, ours, peer, ours / peer

    sizes = (1, 256), (24, 256), (128, 256), (1024, 256), (16, 65536)
    header = "channels", "rows", "share that binds", "ms", "piecewise linear, ms", "ratio"
    print_table("An Adam step of an increasing activation", header, (measure(*s) for s in sizes))


def time_solves_per_sample(arguments):
    """Per task, the seconds of a training step and of a prediction, in a process of their own."""
    path = arguments.baseline or Path(ks.__file__).parents[1]
    code = "import json, network_curves; print(json.dumps(network_curves.time_solves_per_sample()))"
    environment = os.environ | {"PYTHONPATH": str(Path(path).resolve())}
    options = {"cwd": Path(__file__).parent, "env": environment, "stdout": subprocess.PIPE}
    return json.loads(subprocess.run([sys.executable, "-c", code], check=True, **options).stdout)


def report_curves(arguments):
    def measure_speed(task, baseline):
        model = curves.build_conditional(task)
        run_step = curves.make_step(task, model, torch.optim.Adam(model.parameters(), 0.01))
        for _ in range(20):
            run_step()
        step_time, exported = seconds(run_step), ks.export_model(model)
        x, context, _ = task.simulate(curves.PREDICTION_ROWS)
        times = step_time, seconds(lambda: exported(x, context))
        cells = [(1e3 * ours, 1e3 * theirs, theirs / ours) for ours, theirs in zip(times, baseline)]
        return task.name, *cells[0], *cells[1]

    def measure_accuracy(task):
        results = [
            min(curves.train_curves(task, build, rate, task.step_count) for rate in (0.01, 0.03))[1]
            for build in (curves.build_conditional, curves.build_from_guess, type(task).build_peer)
        ]
        return task.name, task.metric, task.step_count, *(f"{value:.4f}" for value in results)

    header = ["task", "step of 256, ms", "per sample, ms", "ratio"]
    header += ["prediction of 500, ms", "per sample, ms", "ratio"]
    title = f"A curve per sample, against a solve per sample ({arguments.baseline or 'this tree'})"
    print_table(title, header, map(measure_speed, TASKS, time_solves_per_sample(arguments)))
    header = "task", "test metric", "steps", "conditional", "with initial=", "cumulative softplus"
    print_table("A curve per sample: accuracy", header, map(measure_accuracy, TASKS))


def report_context(arguments):
    learners = {
        "ConditionalShapeConstrainedFunction": (curves.ConditionalLearner, 5),
        "ShapeConstrainedRegression(components=8)": (curves.MixtureLearner, 2),
    }
    rows = (
        (name, count, spread([curves.train_on_context_task(learner, s) for s in range(count)]))
        for name, (learner, count) in learners.items()
    )
    title = "Increasing in x given ten features, after 300 steps (noise 0.1)"
    print_table(title, ("layer", "seeds", "test RMSE"), rows)
    errors = [layers.train_encoder(seed, 60) for seed in range(20)]
    row = sum(error < 0.03 for error in errors), spread(errors)
    title = "New encoders before an increasing head, after 60 steps (noise 0.01, a constant 0.44)"
    print_table(title, ("seeds of 20 with a test MSE below 0.03", "test MSE"), [row])


@torch.no_grad()
def report_flows(arguments):
    torch.manual_seed(0)
    options = [ks.Increasing(min_slope=0.05)], ks.Box(-3, 3)
    function = ks.ShapeConstrainedFunction(*options)
    conditional = ks.ConditionalShapeConstrainedFunction(*options, context_features=4)
    function.theta.normal_()
    conditional.functions.theta.normal_()
    transforms = {
        "unconditional": function.to_transform(),
        "conditional": conditional.to_transform(torch.randn(4, 4)),
    }
    x = torch.linspace(-7, 7, 100_001, dtype=torch.float64).sinh()

    def measure(name, transform):
        flow = TransformedDistribution(Normal(x.new_zeros(()), 1.0), transform.inv)
        mass = torch.trapezoid(flow.log_prob(x).exp(), x)
        return (
            name,
            (transform.inv(transform(x)) - x).abs().max().item(),
            (mass - 1).abs().max().item(),
        )

    header = "function", "round-trip error", "error of the density's integral"
    print_table("Flows with random parameters", header, (measure(*t) for t in transforms.items()))


def report_tables(arguments):
    import network_tables as tables

    def measure(name):
        splits = [tables.compare_on_table(name, seed) for seed in range(arguments.splits)]
        means = (map(statistics.mean, zip(*(s[label] for s in splits))) for label in tables.MODELS)
        return name, *(f"{e:.3f} / {100 * v:.0f} % / {1e3 * t:.1f}" for e, v, t in means)

    title = "Monotone networks: test RMSE over y's spread / rows with a violation / ms per step"
    print_table(title, ("table", *tables.MODELS), map(measure, tables.TABLES))


SECTIONS = {
    "activations": report_activations,
    "curves": report_curves,
    "context": report_context,
    "flows": report_flows,
    "tables": report_tables,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=list(SECTIONS))
    parser.add_argument("--baseline", help="a directory with the release that solves per sample")
    parser.add_argument("--splits", type=int, default=1, help="of each real table")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for section in arguments.sections or list(SECTIONS)[:-1]:
        SECTIONS[section](arguments)
