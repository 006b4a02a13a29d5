"""The library's ops for vision, sequences and graphs, beside PyTorch, torchvision, torchaudio and transformers."""

import functools
import importlib.util

import plain_forms
import torch
from case import Case, Kernel

from opwright import library


def if_installed(package, call):
    return {package: Kernel(call)} if importlib.util.find_spec(package) else {}


def counted_as(source, adapter):
    """The table gives the lines of `source`, and not those of the function that calls it."""
    return functools.wraps(source, updated=())(lambda *args: adapter(*args))


def vision_roi_align(input, boxes, height, width, *options):
    import torchvision

    return torchvision.ops.roi_align(input, boxes, (height, width), *options)


def vision_nms(*args):
    import torchvision

    return torchvision.ops.nms(*args)


def audio_rnnt_loss(*args):
    import torchaudio

    return torchaudio.functional.rnnt_loss(*args, reduction="none")


def random_boxes(count, side):
    """Like a detector's proposals on a square picture."""
    sizes = side * (0.03 + 0.3 * torch.rand(count, 2) ** 2)
    corners = torch.rand(count, 2) * (side - sizes)
    return torch.cat((corners, corners + sizes), 1)


def lengths(count, most, dtype=torch.int64):
    return torch.linspace(most, most * 0.75, count).to(dtype)


def cases(scale, _):
    """All in float32, which is what the hand-written peers accumulate in."""

    def case(name, *args, **options):
        return Case(getattr(library, name), getattr(plain_forms, name), args, compiles=False, **options)

    def deformable_attention():
        from transformers.models.deformable_detr.modeling_deformable_detr import MultiScaleDeformableAttention

        peer = counted_as(MultiScaleDeformableAttention.forward, plain_forms.deformable_attention)
        shapes = torch.tensor([[76, 100], [38, 50], [19, 25], [10, 13]])
        sizes = shapes.prod(1)
        batch, pixels = max(scale // 4, 1), int(sizes.sum())
        samples = (batch, pixels if scale > 1 else 900, 8, 4, 4)
        locations = torch.rand(*samples[:2], 1, 1, 1, 2) + 0.03 * torch.randn(*samples, 2)
        args = torch.randn(batch, pixels, 8, 32), shapes, sizes.cumsum(0) - sizes, locations, torch.rand(samples)
        return Case(library.deformable_attention, peer, args, compiles=False)

    def roi_align(bins, sampling_ratio):
        boxes = torch.cat((torch.randint(2, (64 * scale, 1)), random_boxes(64 * scale, 800)), 1)
        args = torch.randn(2, 256, 100, 100), boxes, bins, bins, 1 / 8, sampling_ratio, True
        kernels = if_installed("torchvision", vision_roi_align)
        peer = None if kernels else plain_forms.roi_align
        return Case(library.roi_align, peer, args, trained=1, linear=True, compiles=False, kernels=kernels)

    def nms(count):
        kernels = if_installed("torchvision", vision_nms)
        args = random_boxes(count, 800), torch.randperm(count) / count, 0.5
        return Case(library.nms, None if kernels else plain_forms.nms, args, compiles=False, kernels=kernels)

    def ctc_loss(frames, classes, labels):
        """PyTorch's gradient is only right behind a log-softmax, so both sides have one."""

        def behind_softmax(loss):
            return counted_as(loss, lambda logits, *rest: loss(logits.log_softmax(-1), *rest))

        batch = 4 * scale
        args = torch.randn(batch, frames, classes), torch.randint(1, classes, (batch, labels))
        args += lengths(batch, frames), lengths(batch, labels)
        ours, peer = behind_softmax(library.ctc_loss), behind_softmax(plain_forms.ctc_loss)
        return Case(ours, peer, args, compiles=False, native=True)

    def rnnt_loss():
        batch, frames, labels, classes = scale, 200, 50, 1024
        args = torch.randn(batch, frames, labels + 1, classes), torch.randint(classes - 1, (batch, labels)).int()
        args += lengths(batch, frames, torch.int32), lengths(batch, labels, torch.int32)
        return case("rnnt_loss", *args, kernels=if_installed("torchaudio", audio_rnnt_loss), together=True)

    def selective_scan():
        batch, channels, steps = max(scale // 4, 1), 1536 if scale > 1 else 256, 512
        (u, delta, z), (b, c) = torch.randn(3, batch, channels, steps), torch.randn(2, batch, 16, steps)
        args = u, delta, -torch.rand(channels, 16), b, c, torch.randn(channels), z, torch.randn(channels), True
        return case("selective_scan", *args)

    rows = 32768 * scale

    def segments(name, **options):
        ptr = torch.randint(rows + 1, (rows // 16 + 1,)).sort().values
        ptr[0], ptr[-1] = 0, rows
        return case(name, torch.randn(rows, 128), ptr, native=True, **options)

    def scatter_max():
        return case("scatter_max", torch.randn(rows, 64), torch.randint(rows // 16, (rows,)), rows // 16, native=True)

    return {
        "deformable_attention": deformable_attention,
        "roi_align": lambda: roi_align(7, 2),
        "roi_align/adaptive": lambda: roi_align(14, -1),
        "nms": lambda: nms(1000),
        "nms/many": lambda: nms(10000),
        "ctc_loss": lambda: ctc_loss(500, 32, 150),
        "ctc_loss/subwords": lambda: ctc_loss(250, 1024, 50),
        "rnnt_loss": rnnt_loss,
        "selective_scan": selective_scan,
        "segment_sum": lambda: segments("segment_sum", linear=True),
        "segment_max": lambda: segments("segment_max"),
        "scatter_max": scatter_max,
        "knn": lambda: case("knn", torch.randn(2 * scale, 2048, 3), torch.randn(2 * scale, 2048, 3), 16),
    }
