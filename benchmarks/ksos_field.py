"""KSoS against the literal formulation in cvxpylayers, on the paper's simulated vector field."""

import multiprocessing

import torch
from timing import in_new_process, print_table, seconds

import torchksos as ks

SQUARE = ks.Box([0, 0], [1, 1])
#: The paper's two penalties of 1e-3, for a mean over its five rows.
PENALTY = 2e-4
#: A literal program gets this many seconds.
TIMEOUT = 45


def sample_field(seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(5, 2, generator=generator, dtype=torch.float64)
    noise = 0.01 * torch.randn(5, 2, generator=generator, dtype=torch.float64)
    return x, x * (1 - x - x.flip(1) * x.new_tensor([0.2, 0.4])) + noise


def create_layer(points):
    return ks.ShapeConstrainedRegression(
        [ks.Invariant(SQUARE), ks.Interpolates([[0.0, 0.0]], [[0.0, 0.0]])],
        outputs=2,
        kernel=ks.Gaussian(1.0),
        domain=SQUARE,
        ridge=PENALTY,
        intercept=False,
        method=ks.KSoS(points, trace_penalty=PENALTY),
    )


def time_layer(points):
    layer, (x, y) = create_layer(points), sample_field()
    return seconds(lambda: layer(x, y)(x / 2).square().sum().backward())


def run_literal_program(points, engine, results):
    """Problem (26): full Cholesky factors, one operator, and cvxpylayers' own backward pass."""
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    x, y = sample_field()
    along = torch.linspace(0, 1, points // 4, dtype=torch.float64)
    faces = [(axis, end) for axis in range(2) for end in (0.0, 1.0)]
    edge = torch.cat([torch.stack([0 * along + end, along], 1).roll(j, 1) for j, end in faces])
    inward = torch.cat([torch.eye(2)[j].expand(len(along), 2) * (1 - 2 * end) for j, end in faces])
    size = len(x) + points
    w, operator = cp.Variable((size, 2)), cp.Variable((points, points), PSD=True)
    data, boundary = cp.Parameter((len(x), size)), cp.Parameter((points, size))
    products = cp.Parameter((points, points**2))
    cost = cp.sum_squares(data @ w - y.numpy()) / len(x)
    cost += PENALTY * (cp.sum_squares(w) + cp.trace(operator))
    flow = cp.sum(cp.multiply(inward.numpy(), boundary @ w), axis=1)
    constraints = [boundary[0] @ w == 0, flow == products @ cp.vec(operator, order="C")]
    problem = cp.Problem(cp.Minimize(cost), constraints)
    layer = CvxpyLayer(problem, [data, boundary, products], [w], solver=engine)

    def factorise(rows, width):
        gram = (-(rows[:, None] - rows).square().sum(-1) / (2 * width**2)).exp()
        return torch.linalg.cholesky(gram + 1e-8 * torch.eye(len(rows)))

    def run_step():
        width = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
        features, phi = factorise(torch.cat([x, edge]), width), factorise(edge, width / 2)
        outer = (phi[:, :, None] * phi[:, None]).flatten(1)
        (weights,) = layer(features[: len(x)], features[len(x) :], outer)
        (features @ weights).square().sum().backward()

    results.put(seconds(run_step))


def time_literal_program(points, engine):
    context = multiprocessing.get_context("forkserver")
    results = context.SimpleQueue()
    process = context.Process(target=run_literal_program, args=(points, engine, results))
    process.start()
    process.join(TIMEOUT)
    process.kill()
    return None if results.empty() else results.get()


def main():
    ours = {points: time_layer(points) for points in (8, 48, 88, 128, 168, 208)}
    ours[1000], memory = in_new_process(time_layer, 1000)
    rows = [(points, elapsed, elapsed / ours[48]) for points, elapsed in ours.items()]
    print_table("The paper's field, forward and backward", ["M", "seconds", "× M = 48"], rows)
    print(f"\nPeak memory of a process that solves M = 1,000: {memory:.2f} GB.")
    literal = ((engine, time_literal_program(88, engine)) for engine in ("DIFFCP", "MOREAU"))
    rows = (
        (
            engine.lower(),
            elapsed or f"no answer in {TIMEOUT}",
            elapsed / ours[88] if elapsed else "",
        )
        for engine, elapsed in literal
    )
    print_table("The literal formulation at M = 88", ["engine", "seconds", "× ours"], rows)


if __name__ == "__main__":
    main()
