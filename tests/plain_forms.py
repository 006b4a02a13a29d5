"""The library's irregular ops in plain PyTorch, for the tests and the benchmarks. They take the ops' arguments."""

import math

import torch
from torch.nn import functional


def deformable_attention(value, spatial_shapes, level_start_index, sampling_locations, attention_weights):
    from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

    shapes = spatial_shapes, spatial_shapes.tolist(), level_start_index
    return MultiScaleDeformableAttention()(value, *shapes, sampling_locations, attention_weights, 64)


def roi_align(input, boxes, pooled_height, pooled_width, spatial_scale=1.0, sampling_ratio=-1, aligned=False):
    """Sampling and averaging are linear, and act on each axis alone."""

    def matrix(low, high, bins, pixels):
        size = (high - low if aligned else (high - low).clamp(min=1)) / bins
        samples = sampling_ratio if sampling_ratio > 0 else max(math.ceil(size.item()), 0)
        at = (low + size * (torch.arange(bins * samples).to(input) + 0.5) / samples)[:, None]
        tents = (1 - (at.clamp(0, pixels - 1) - torch.arange(pixels).to(input)).abs()).relu()
        return (tents * ((at >= -1) & (at <= pixels))).view(bins, samples, pixels).sum(1) / max(samples, 1)

    pooled = []
    for image, (x1, y1, x2, y2) in zip(boxes[:, 0].int(), boxes[:, 1:] * spatial_scale - aligned / 2, strict=True):
        down, across = matrix(y1, y2, pooled_height, input.shape[2]), matrix(x1, x2, pooled_width, input.shape[3])
        pooled.append(down @ input[image] @ across.T)
    return torch.stack(pooled)


def nms(boxes, scores, iou_threshold):
    low, high, keep = boxes[:, :2], boxes[:, 2:], []
    areas, left = (high - low).prod(1), scores.argsort(descending=True, stable=True)
    while len(left):
        best, left = left[0], left[1:]
        both = (high[left].minimum(high[best]) - low[left].maximum(low[best])).relu().prod(1)
        left = left[~(both / (areas[best] + areas[left] - both) > iou_threshold)]
        keep.append(int(best))
    return left.new_tensor(keep)


def ctc_loss(log_probs, targets, input_lengths, target_lengths, blank=0, zero_infinity=False):
    lengths = input_lengths, target_lengths
    return functional.ctc_loss(log_probs.transpose(0, 1), targets, *lengths, blank, "none", zero_infinity)


def rnnt_loss(logits, targets, logit_lengths, target_lengths, blank=-1, fused_log_softmax=True):
    """A frame at a time: within one, the labels emitted so far are a running sum."""
    log_probs = logits.log_softmax(-1) if fused_log_softmax else logits
    labels = targets.long()[:, None, :, None].expand(-1, logits.shape[1], -1, -1)
    emitted = functional.pad(log_probs[:, :, :-1].gather(3, labels)[..., 0].cumsum(2), (1, 0)).unbind(1)
    waits = log_probs[..., blank].unbind(1)
    left = [emitted[0] + waits[0]]
    for sums, wait in zip(emitted[1:], waits[1:], strict=True):
        left.append((left[-1] - sums).logcumsumexp(1) + sums + wait)
    return -torch.stack(left, 1)[range(len(logits)), logit_lengths - 1, target_lengths]


def selective_scan(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False, initial_state=None):
    delta = delta if delta_bias is None else delta + delta_bias[:, None]
    delta = functional.softplus(delta) if delta_softplus else delta
    state, outputs = 0 if initial_state is None else initial_state, []
    for step, x, b, c in zip(*(each.unbind(2) for each in (delta, u, B, C)), strict=True):
        state = (step[..., None] * A).exp() * state + (step * x)[..., None] * b[:, None]
        outputs.append(torch.einsum("bdn,bn->bd", state, c))
    out = torch.stack(outputs, 2) + (0 if D is None else D[:, None] * u)
    return out if z is None else out * functional.silu(z), state


def segment_sum(src, ptr):
    return torch.segment_reduce(src, "sum", offsets=ptr, unsafe=True)


def segment_max(src, ptr):
    return torch.segment_reduce(src, "max", offsets=ptr, unsafe=True).where(ptr.diff()[:, None] > 0, 0)


def scatter_max(src, index, dim_size):
    spread, n = index[:, None].expand_as(src), len(src)
    most = src.new_zeros(dim_size, src.shape[1]).scatter_reduce(0, spread, src.detach(), "amax", include_self=False)
    rows = torch.arange(n, device=src.device)[:, None].where((src == most[index]) | src.isnan(), n)
    first = torch.full_like(most, n, dtype=torch.int64).scatter_reduce(0, spread, rows, "amin")
    return src.gather(0, first.clamp(max=n - 1)).where(first < n, 0), first


def knn(x, y, k):
    distances, indices = torch.cdist(y, x).topk(k, largest=False)
    return distances.square(), indices
