"""Products in register tiles are right at sizes that no tile divides."""

import programs
import pytest
import torch
from compiler.test_schedules import normal, with_gradients

import opwright as ow
from opwright.call import using_target


@ow.op("m d, n d -> m")
def nearest_distance(points, centres):
    return ow.min(ow.sum((points[:, None] - centres[None]) ** 2, axis=2), axis=1)


@ow.op("... m k, ... k n -> ... m n")
def in_loops(a, b):
    out = ow.zeros((a.shape[0], b.shape[1]))
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            for k in range(a.shape[1]):
                out[i, j] += a[i, k] * b[k, j]
    return out


@ow.op("... k, n k -> ... n")
def project(x, weight):
    return weight @ x


def linear_relu(x, weight, bias):
    return torch.addmm(bias, x, weight).relu()


CASES = {
    "an ending": (programs.linear_relu, linear_relu, lambda: (normal(1031, 35), normal(35, 36), normal(36))),
    "a reduction": (
        nearest_distance,
        lambda a, b: torch.cdist(a, b).amin(1) ** 2,
        lambda: (normal(67, 36), normal(131, 36)),
    ),
    "loops": (in_loops, torch.matmul, lambda: (normal(3, 37, 41).mT, normal(3, 37, 39))),
    "long rows": (project, lambda x, w: x @ w.T, lambda: (normal(3, 87, 36).double(), normal(258, 36).double())),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, target):
    op, peer, make = CASES[name]
    for got, want in zip(with_gradients(op, make()), with_gradients(peer, [a.double() for a in make()]), strict=True):
        torch.testing.assert_close(got.double(), want, rtol=1e-5, atol=1e-5 * want.abs().max().item())


def test_an_empty_batch(target):
    assert project(normal(0, 87, 36).double(), normal(258, 36).double()).shape == (0, 87, 258)


def test_a_side_that_is_not_taken_adds_no_nan(target):
    x, weight, bias = CASES["an ending"][2]()
    x[1029, 34], weight[34] = -torch.inf, weight[34].abs()
    _, *got = with_gradients(programs.linear_relu, [x, weight, bias])
    _, *want = with_gradients(linear_relu, [x.detach().clamp(min=-1e30), weight, bias])
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-3)


def test_loads_are_shared_and_a_gradient_needs_no_atomics():
    with using_target("sm_90"):
        text = project.explain(torch.empty(100_000, 64), torch.empty(64, 64))
    for half in text.split("\n# Backward"):
        assert half.count("fma.rn.f32") > 4 * half.count("ld.global")
    assert "red.global" not in text and "atom." not in text
