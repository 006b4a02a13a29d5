"""Ops of other shapes than the gallery's, to show where the default schedules hold and where they do not."""

import opwright as ow


@ow.op
def bias_gelu(x, bias):
    y = x + bias
    return 0.5 * y * (1 + ow.erf(y * 0.7071067811865476))


@ow.op("n -> ()")
def norm(x):
    return ow.sqrt(ow.sum(x * x))


@ow.op("n d -> d")
def column_variance(x):
    centred = x - ow.mean(x, axis=0)
    return ow.mean(centred * centred, axis=0)


@ow.op("... n -> ... n")
def log_softmax(x):
    return x - ow.logsumexp(x)


@ow.op("... n -> ... n")
def running_total(x):
    return ow.cumsum(x)


@ow.op("... 3, ... 3 -> ... 3")
def cross(a, b):
    return ow.stack((a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]))


@ow.op("... h w -> ... (h - 2) (w - 2)")
def laplacian(image):
    return image[:-2, 1:-1] + image[2:, 1:-1] + image[1:-1, :-2] + image[1:-1, 2:] - 4 * image[1:-1, 1:-1]


@ow.op("... h w -> ... (h // 2) (w // 2)")
def mean_pool(image):
    rows, columns = image.shape[0] // 2, image.shape[1] // 2
    out = ow.empty((rows, columns))
    for i, j in ow.foreach(rows, columns):
        out[i, j] = ow.mean(image[2 * i : 2 * i + 2, 2 * j : 2 * j + 2])
    return out


@ow.op("m n -> n m")
def transpose(x):
    return x.T


@ow.op("v d, ... -> ... d")
def embed(table, token):
    return table[token]


@ow.op("... d -> ... d")
def interleaved_swap(x):
    out = ow.empty_like(x)
    out[0::2] = -x[1::2]
    out[1::2] = x[0::2]
    return out


@ow.op("... d, k d -> ...")
def nearest(point, centres):
    return ow.argmin(ow.sum((centres - point) ** 2, axis=1))


@ow.op("... t d, ... t d -> ... t d")
def gated_state(gate, x):
    out = ow.empty_like(x)
    state = ow.zeros(x.shape[1])
    for t in range(len(x)):
        keep = ow.sigmoid(gate[t])
        state = keep * state + (1 - keep) * x[t]
        out[t] = state
    return out
