"""Trains a gated linear RNN in JAX, with an op and with `lax.scan`: `python examples/jax_recurrence.py`."""

import jax
import jax.numpy as jnp
import numpy as np

import opwright as ow

STEPS, BATCH, LENGTH, WIDTH = 200, 16, 64, 16


@ow.op("... t, ... t -> ... t")
def recurrence(a, b):
    out = ow.empty_like(b)
    h = 0.0
    for t in range(len(b)):
        h = a[t] * h + b[t]
        out[t] = h
    return out


def scanned(a, b):
    def step(h, pair):
        h = pair[0] * h + pair[1]
        return h, h

    return jax.lax.scan(step, jnp.zeros(len(a)), (a.T, b.T))[1].T


def batch(random):
    """The task: at each step, give the value that was last marked."""
    values, marks = random.standard_normal((BATCH, LENGTH)), random.random((BATCH, LENGTH)) < 0.15
    marks[:, 0] = True
    latest = np.maximum.accumulate(marks * np.arange(LENGTH), axis=1)
    return np.stack([values, marks, np.ones_like(values)], axis=1), np.take_along_axis(values, latest, axis=1)


def train(layer):
    def predict(weights, inputs):
        keep = jax.nn.sigmoid(4 * weights["gate"] @ inputs)
        return weights["read"] @ layer(keep, (1 - keep) * (weights["write"] @ inputs))

    def loss(weights, inputs, targets):
        return jnp.mean((jax.vmap(predict, (None, 0))(weights, inputs) - targets) ** 2)

    @jax.jit
    def step(weights, inputs, targets):
        value, grads = jax.value_and_grad(loss)(weights, inputs, targets)
        return jax.tree.map(lambda weight, grad: weight - 0.2 * grad, weights, grads), value

    random = np.random.default_rng(0)
    start = 0.3 * random.standard_normal((WIDTH, 7))
    weights, losses = {"gate": start[:, :3], "write": start[:, 3:6], "read": start[:, 6]}, []
    for _ in range(STEPS):
        weights, value = step(weights, *batch(random))
        losses.append(float(value))
    return losses


def main():
    with jax.default_matmul_precision("highest"):
        ours, theirs = train(recurrence), train(scanned)
    print("step   opwright   lax.scan")
    for at in (*range(0, STEPS, 50), STEPS - 1):
        print(f"{at:4} {ours[at]:10.6f} {theirs[at]:10.6f}")
    gap = max(abs(mine / other - 1) for mine, other in zip(ours, theirs, strict=True))
    print(f"On the {jax.default_backend().upper()}, the losses differ by at most {gap:.1e} of their size.")
    if not (gap < 1e-3 and ours[-1] < ours[0] / 10):
        raise SystemExit("the losses should agree, and fall to a tenth")


if __name__ == "__main__":
    main()
