"""The standard ops and the operators of values, against NumPy and PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import opwright as ow
from opwright import ops
from opwright.graph import sizes

X = np.random.default_rng(0).standard_normal((2, 5, 6)).astype(np.float32)
T = torch.from_numpy(X)
W = X[0, 0]
AT = np.random.default_rng(1).permuted(np.broadcast_to(np.arange(5)[:, None], X.shape), axis=1)[:, :3]
REPEATED = np.zeros((2, 1, 6), np.int64)

CASES = {
    "operators": (lambda x: [(1 - x) ** 2 / 3 % 2, (x > 0) & ~(x >= 1), W * -x, 2**x, x == W], None),
    "indexing": (
        lambda x: [x[1, None, ..., 1:-1:2], x[..., ::-1, 4:99], x[:, -2:].T, x.reshape(-1, 3), x[:, 2:2]],
        None,
    ),
    "products": (lambda x: [x @ W, W @ x[0].T, x @ x[0].T + W[:5].sum(), (x > 0) * 3 @ (x[0].T > 0)], None),
    "activations": (
        lambda x: [ops.relu(x), ops.silu(x), ops.gelu(x), ops.gelu(x, "tanh"), ops.where(x > 0, 1.0, x), ops.erf(x)],
        lambda: [F.relu(T), F.silu(T), F.gelu(T), F.gelu(T, approximate="tanh"), torch.where(T > 0, 1.0, T), T.erf()],
    ),
    "reductions": (
        lambda x: [ops.mean(x, (0, 2), True), ops.max(x), ops.argmin(x, 1), ops.any(x > 1, -1), ops.cumsum(x, 1)],
        lambda: [X.mean((0, 2), keepdims=True), X.max(), X.argmin(1), (X > 1).any(-1), X.cumsum(1)],
    ),
    "norms": (
        lambda x: [ops.softmax(x, 1), ops.layer_norm(x, W, W), ops.layer_norm(x, eps=1.0), ops.rms_norm(x, W)],
        lambda: [
            T.softmax(1),
            F.layer_norm(T, [6], T[0, 0], T[0, 0]),
            F.layer_norm(T, [6], eps=1.0),
            F.rms_norm(T, [6], T[0, 0], 1e-6),
        ],
    ),
    "positions": (
        lambda x: [
            ops.gather(x, AT[0], 1),
            ops.gather_along(x, AT, 1),
            ops.scatter_along(x, AT, x[:, :3], 1),
            ops.scatter_along(x, REPEATED, x, add=True),
            ops.concatenate([x, X, x[:, :1]], 1),
        ],
        lambda: [
            X.take(AT[0], 1),
            np.take_along_axis(X, AT, 1),
            T.scatter(1, torch.tensor(AT), T),
            T.scatter_add(2, torch.tensor(REPEATED).expand(T.shape), T),
            np.concatenate([X, X, X[:, :1]], 1),
        ],
    ),
    "pools": (
        lambda x: [
            ops.max_pool2d(x, 3, 2, 1),
            ops.avg_pool2d(x, (2, 3), 1, 1),
            ops.max_pool2d(ops.cast(x * 9, ow.int64), 2),
        ],
        lambda: [F.max_pool2d(T, 3, 2, 1), F.avg_pool2d(T, (2, 3), 1, 1), F.max_pool2d((T * 9).long(), 2)],
    ),
    "sizes": (
        lambda x: [
            ops.arange(x.shape[1] // 2, ow.float32),
            ops.full([x.shape[1], 2], x.shape[1], ow.int8),
            x[:, : ops.minimum(x.shape[1], 9)],
        ],
        lambda: [np.float32([0, 1]), np.full((5, 2), 5, np.int8), X],
    ),
    "sizes as numbers": (
        lambda x: [
            x.shape[1] > x * 9,
            x.shape[1] / x,
            ops.clip(x, -0.5, 1),
            x[:, : ops.minimum(x.shape[1], np.int8(2))],
        ],
        lambda: [X * 9 < 5, 5 / X, X.clip(-0.5, 1), X[:, :2]],
    ),
    "complex": (lambda x: [abs((x * 1j + 2)[:, ::-1] * x), (x + 1j) @ x[0].T], None),
}


@pytest.mark.parametrize("name", CASES)
def test_standard_ops(name, device):
    forward, expected = CASES[name]
    graph = ow.Graph(name, forward, [ow.TensorType(ow.float32, [2, "n", 6])])
    results = ow.InferenceSession([device]).load(graph).execute(ow.Tensor.from_numpy(X).to(device))
    for result, wanted in zip(results, expected() if expected else forward(X), strict=True):
        np.testing.assert_allclose(result.to_numpy(), np.asarray(wanted), 1e-5, 1e-5, strict=True)


def test_a_narrow_product_sums_in_float32(device):
    x = torch.full((2, 600), 1.0, dtype=torch.bfloat16)
    graph = ow.Graph("narrow", lambda x: x @ x.T, [ow.TensorType(torch.bfloat16, x.shape)])
    (result,) = ow.InferenceSession([device]).load(graph).execute(ow.Tensor.from_dlpack(x).to(device))
    assert result.dtype is ow.bfloat16 and (result.to_numpy() == 600).all()


@ow.op(mutates="x")
def clear(x):
    x[...] = 0


@pytest.mark.parametrize(
    ("forward", "error", "words"),
    [
        (lambda x, y: x + y, ValueError, r"^add: .*\(n, 4\) and y \(m, 4\) do not broadcast"),
        (lambda x, y: x @ y, ValueError, r"cannot multiply the shapes \(n, 4\) and \(m, 4\)"),
        (lambda x, y: x.reshape(y.shape), ValueError, "cannot reshape"),
        (lambda x, y: x.reshape(-1, -1), ValueError, "what -1 is"),
        (lambda x, y: ops.broadcast_to(x, [3, 4]), ValueError, "cannot broadcast"),
        (lambda x, y: ops.transpose(x, [0, 0]), ValueError, "not an order"),
        (lambda x, y: ops.sum(x, 2), ValueError, "no axis 2"),
        (lambda x, y: ops.concatenate([x, y], 1), ValueError, "may differ only in axis 1"),
        (lambda x, y: ops.gather(x, y), TypeError, "must be integers"),
        (lambda x, y: ops.max_pool2d(x, 2, padding=2), ValueError, "half a kernel"),
        (lambda x, y: x[:, 4], IndexError, "out of range"),
        (lambda x, y: x[x > 0], TypeError, "gather"),
        (lambda x, y: x if x > 0 else y, TypeError, "no elements until"),
        (lambda x, y: np.asarray(x), TypeError, "no elements until"),
        (lambda x, y: ow.exp(x), TypeError, "ow.ops"),
        (lambda x, y: x if x.shape[0] > 3 else y, TypeError, "not known until"),
        (lambda x, y: x * x.shape[0] ** -0.5, TypeError, "such as rsqrt"),
        (lambda x, y: x * (0.5 * x.shape[0]), TypeError, "such as rsqrt"),
        (lambda x, y: x[: len(y)], TypeError, r"use shape\[0\]"),
        (lambda x, y: range(x.shape[0]), TypeError, "not known until"),
        (lambda x, y: x.shape[0], TypeError, "ow.ops.cast makes a value"),
        (lambda x, y: x.sum(), AttributeError, "'sum'.*ow.ops"),
        (lambda x, y: clear(x), TypeError, "clear mutates x"),
        (lambda x, y: ops.rms_norm(x, eps=y), TypeError, "eps is not a tensor"),
        (lambda x, y: None, TypeError, "no output"),
        (lambda x, y: x & y[0], ow.CompileError, "integers"),
    ],
)
def test_a_wrong_graph_is_refused(forward, error, words):
    with pytest.raises(error, match=words):
        ow.Graph("wrong", forward, [ow.TensorType(ow.float32, [name, 4]) for name in "nm"])


def test_a_value_or_size_of_another_graph_is_refused():
    kept, types = [], [ow.TensorType(ow.float32, ["n"])]
    ow.Graph("first", lambda x: kept.append(x) or x, types)
    with pytest.raises(ValueError, match="input x of another graph"):
        ow.Graph("second", lambda y: y + kept[0], types)
    with pytest.raises(ValueError, match="nothing gives the size n"):
        ow.Graph("second", lambda: ops.arange(kept[0].shape[0]))


@pytest.mark.parametrize("shape", ["n", [-1], [2**49], [1.5], ["_n"], ["a b"], ["if"], [1] * 65])
def test_a_wrong_shape_is_refused(shape):
    with pytest.raises((TypeError, ValueError), match=r"size|shape|axes"):
        ow.TensorType(ow.float32, shape)


@pytest.mark.parametrize(
    ("text", "simplified"),
    [
        ("(a + 1) * (b - 2) * 6 // (2 * a + 2)", "3*b - 6"),
        ("a * 4 % 2 + min(a, a + 1) - a", "0"),
        ("1 - (a + 1) // 2 * b", "-1*((a + 1) // (2))*b + 1"),
        ("max(a % b, 2) << b", "((max(((a) % (b)), 2)) << (b))"),
    ],
)
def test_sizes_have_a_normal_form_that_keeps_their_value(text, simplified):
    size, known = sizes.parse(text), {"a": 11, "b": 4}
    assert str(size) == simplified and sizes.parse(simplified) == size
    assert sizes.evaluate(size, known) == eval(text, dict(known))
