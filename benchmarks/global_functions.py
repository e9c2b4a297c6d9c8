"""Standard test functions of global optimisation, each with a box and its minimum there."""

import math

import torch

import torchksos as ks


def create_hartmann(rates, centres):
    rates, centres, heights = (
        torch.tensor(entries, dtype=torch.float64) for entries in (rates, centres, [1, 1.2, 3, 3.2])
    )

    def hartmann(x):
        exponents = (rates * (x.unsqueeze(-2) - 1e-4 * centres).square()).sum(-1)
        return -(heights * (-exponents).exp()).sum(-1)

    return hartmann


def branin(x):
    a, b = x.unbind(-1)
    valley = b - 5.1 / (4 * math.pi**2) * a**2 + 5 / math.pi * a - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * a.cos() + 10


def rosenbrock(x):
    return (100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2).sum(-1)


def rastrigin(x):
    return (10 + x.square() - 10 * (2 * math.pi * x).cos()).sum(-1)


def ackley(x):
    cone = 20 * (-0.2 * x.square().mean(-1).sqrt()).exp()
    return 20 + math.e - cone - (2 * math.pi * x).cos().mean(-1).exp()


hartmann_3 = create_hartmann(
    [[3, 10, 30], [0.1, 10, 35], [3, 10, 30], [0.1, 10, 35]],
    [[3689, 1170, 2673], [4699, 4387, 7470], [1091, 8732, 5547], [381, 5743, 8828]],
)
hartmann_6 = create_hartmann(
    [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ],
    [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ],
)

FUNCTIONS = {
    "Branin": (branin, ks.Box([-5, 0], [10, 15]), 0.39788735772973816),
    "Hartmann-3": (hartmann_3, ks.Box([0] * 3, 1), -3.862779787332663),
    "Hartmann-6": (hartmann_6, ks.Box([0] * 6, 1), -3.322368011415515),
    "Rosenbrock-2": (rosenbrock, ks.Box([-2.048] * 2, 2.048), 0.0),
    "Rosenbrock-4": (rosenbrock, ks.Box([-2.048] * 4, 2.048), 0.0),
    "Rastrigin-2": (rastrigin, ks.Box([-5.12] * 2, 5.12), 0.0),
    "Ackley-2": (ackley, ks.Box([-32.768] * 2, 32.768), 0.0),
}
