"""Two gloo processes on loopback, against one process that holds everything."""

import datetime
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import torchksos as ks

QUERY = torch.linspace(0.1, 0.9, 9, dtype=torch.float64)
EXAMPLES = Path(__file__).parents[1] / "examples"
CONSTRAINTS = [ks.Increasing(0)]


def table(rows=40, inputs=1):
    torch.manual_seed(1)
    x = torch.rand(rows, inputs, dtype=torch.float64)
    x = x[x[:, 0].argsort()]
    return {"x": x, "y": (5 * x).sin().sum(1) + 0.2 * torch.randn(rows, dtype=torch.float64)}


def plain():
    return table(), 13, {}


def weighted_with_one_row_apart():
    return {**table(), "weights": torch.rand(40).double() + 0.1}, 1, {"domain": ks.Box(0, 1)}


def repeated_across_shards():
    data = {**table(20), "weights": torch.rand(20).double() + 0.1}
    return {name: torch.cat([value, value[5:]]) for name, value in data.items()}, 20, {}


def one_shard_masked():
    return {**table(), "mask": torch.arange(40) >= 3}, 3, {"solver": "cvxpylayers"}


def additive_with_two_outputs():
    data = table(inputs=4)
    data["y"] = torch.stack([data["y"], data["y"].square()], 1)
    return data, 25, {"kernel": ks.Additive(4), "outputs": 2, "domain": ks.Box(0, 1)}


SHARDED = [
    plain,
    weighted_with_one_row_apart,
    repeated_across_shards,
    one_shard_masked,
    additive_with_two_outputs,
]


def sharded_fit(case, rank=None):
    """Predictions and gradients; of all rows in one process if there is no rank."""
    data, cut, options = case()
    kind = ks.ShapeConstrainedRegression if rank is None else ks.ShardedRegression
    layer = kind(CONSTRAINTS, **{"solver": "torch", **options})
    own = slice(None) if rank is None else [slice(cut), slice(cut, None)][rank]
    names = [name for name in data if name != "mask" and (name != "x" or "domain" in options)]
    leaves = [data[name].requires_grad_() for name in names]
    model = layer if rank is None else DistributedDataParallel(layer)
    fit = model(**{name: value[own] for name, value in data.items()})
    values = fit(QUERY[:, None].expand(-1, fit.domain.inputs))
    # Each process scores other queries.
    losses = [values[:4].square().sum(), values[4:].exp().sum()]
    (sum(losses) / 2 if rank is None else losses[rank]).backward()
    shared = [values, fit.ridge, fit.objective, fit.domain.lower, fit.domain.upper]
    gradients = [parameter.grad for parameter in layer.parameters()]
    return [t.detach() for t in shared], gradients, [leaf.grad for leaf in leaves]


class Learner(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid())
        self.head = ks.ShapeConstrainedRegression(CONSTRAINTS, domain=ks.Box(0, 1), solver="torch")
        self.link = ks.ShapeConstrainedFunction(CONSTRAINTS, ks.Box(-4, 4), solver="torch")
        # The constraint binds, so the surrogate gradient is in use.
        self.link.theta.data.normal_(0, 2)
        self.curve = ks.ConditionalShapeConstrainedFunction(CONSTRAINTS, ks.Box(-4, 4), 3, 2)

    def forward(self, x, y):
        codes = self.encoder(x)
        values = self.link(self.head(codes[:, :10], y[:, :10])(codes))
        return (self.curve(values, x[:, 0]) - y).square().mean()


def train_on_tasks(rank=None):
    torch.manual_seed(2)
    learner = Learner().double()
    model = learner if rank is None else DistributedDataParallel(learner)
    optimiser, gradients = torch.optim.SGD(model.parameters(), 0.005), []
    for x in torch.randn(3, 4, 16, 3, dtype=torch.float64):
        x = x if rank is None else x.chunk(2)[rank]
        optimiser.zero_grad()
        model(x, x[..., 0] + x[..., 1].sin()).backward()
        gradients.append([parameter.grad.clone() for parameter in model.parameters()])
        optimiser.step()
    return gradients


def train_with_lightning(output_directory, processes):
    """Two steps on the same eight tasks. Adam's first moments then hold their gradients."""
    sys.path.insert(0, str(EXAMPLES))
    runpy.run_path(str(EXAMPLES / "few_shot.py"))["main"](
        f"--size 8 --batch-size {8 // processes} --processes {processes} --epochs 2 --device cpu "
        "--solver torch".split()
        + [
            "--checkpoints",
            str(output_directory),
            "--output",
            str(output_directory / "picture.png"),
        ]
    )
    sys.path.remove(str(EXAMPLES))
    state = torch.load(output_directory / "increasing" / "last.ckpt")["optimizer_states"][0][
        "state"
    ]
    return [moments["exp_avg"] for moments in state.values()]


def refusals(rank):
    data, layer = table(), ks.ShardedRegression(CONSTRAINTS)
    calls = {
        "rank 1: y holds NaN": lambda: layer(data["x"], data["y"] * [1, torch.nan][rank]),
        "differ only in their rows": lambda: layer(**table(inputs=1 + rank)),
        "must lie in the domain": lambda: layer(data["x"] + rank, data["y"], domain=ks.Box(0, 1)),
        "Matern with 1 input": lambda: ks.ShardedRegression(kernel=ks.Matern())(**data),
    }
    messages = dict.fromkeys(calls, "")
    for name, call in calls.items():
        try:
            call()
        except ValueError as error:
            messages[name] = str(error)
    return messages


def work(rank, output_directory):
    torch.set_num_threads(1)
    # LOCAL_RANK tells Lightning that its processes already exist.
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", LOCAL_RANK=str(rank))
    wait = datetime.timedelta(seconds=200)
    dist.init_process_group(
        "gloo", f"file://{output_directory}/store", wait, world_size=2, rank=rank
    )
    results = {"refusals": refusals(rank), "tasks": train_on_tasks(rank)}
    results |= {case.__name__: sharded_fit(case, rank) for case in SHARDED}
    results["lightning"] = train_with_lightning(output_directory, 2)
    torch.save(results, output_directory / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(work, (output_directory,), nprocs=2)
    return [torch.load(output_directory / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", SHARDED)
def test_a_sharded_fit_equals_the_unsharded(ranks, case):
    values, of_parameters, of_rows = sharded_fit(case)
    first, second = (results[case.__name__] for results in ranks)
    for shard in (first, second):
        torch.testing.assert_close(shard[0], values, atol=1e-7, rtol=1e-6)
        torch.testing.assert_close(shard[1], of_parameters, atol=1e-6, rtol=1e-4)
    joined = [(a + b) / 2 for a, b in zip(first[2], second[2])]
    torch.testing.assert_close(joined, of_rows, atol=1e-6, rtol=1e-4)


def test_two_processes_over_tasks_have_the_gradients_of_one(ranks):
    for results in ranks:
        torch.testing.assert_close(results["tasks"], train_on_tasks(), atol=1e-7, rtol=1e-4)


def test_a_trainer_on_two_processes_has_the_gradients_of_one(ranks, tmp_path):
    expected = train_with_lightning(tmp_path, 1)
    torch.testing.assert_close(ranks[0]["lightning"], expected, atol=1e-6, rtol=1e-3)


def test_every_process_refuses_what_one_cannot_serve(ranks):
    for results in ranks:
        for expected, message in results["refusals"].items():
            assert expected in message


def test_other_losses_and_a_missing_group_are_refused():
    with pytest.raises(ks.UnsupportedError, match="Pinball"):
        ks.ShardedRegression(loss=ks.Pinball(0.5))
    with pytest.raises(RuntimeError, match="init_process_group"):
        ks.ShardedRegression()(**table())
