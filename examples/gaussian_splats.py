"""Fits a photograph with 2D Gaussian splats by gradient descent. The renderer is one op, and its gradient is derived.

pip install '.[examples,torch]'
python examples/gaussian_splats.py [PHOTO] [-o FOLDER] [--splats N] [--steps N] [--size PIXELS]
"""

import argparse
import math
import sys
import time
from pathlib import Path

import torch
from photo_filters import ASTRONAUT, read_planes, write_planes
from PIL import Image

import opwright as ow

REACH = 3  # standard deviations, at which a splat has faded to nothing
STAGES = 6  # pictures in the strip that shows the progress


@ow.op("n 2, n 2, n, n c -> c height width")
def render(centres, sizes, angles, colours, height: int, width: int):
    """The sum of the splats. Each is an ellipse with two standard deviations, in pixels, turned by an angle."""
    image = ow.zeros((colours.shape[1], height, width))
    for i in ow.foreach(len(centres)):
        (x0, y0), (long, short), cos, sin = centres[i], sizes[i], ow.cos(angles[i]), ow.sin(angles[i])
        wide, high = REACH * ow.hypot(long * cos, short * sin), REACH * ow.hypot(long * sin, short * cos)
        rows = range(max(math.ceil(y0 - high), 0), min(math.ceil(y0 + high), height))
        columns = range(max(math.ceil(x0 - wide), 0), min(math.ceil(x0 + wide), width))
        for y, x in ow.foreach(rows, columns):
            along, across = ((x - x0) * cos + (y - y0) * sin) / long, ((y - y0) * cos - (x - x0) * sin) / short
            weight = ow.exp(-(along * along + across * across) / 2) - math.exp(-(REACH**2) / 2)
            image[:, y, x] += colours[i] * max(weight, 0)
    return image


def fit(photo, count, steps):
    """Gives the picture before each step, and after the last."""
    _, height, width = photo.shape
    spacing = math.sqrt(height * width / count)
    centres = torch.rand(count, 2) * torch.tensor([width - 1, height - 1])
    colours = photo.cpu()[:, centres[:, 1].round().long(), centres[:, 0].round().long()].T / 4
    log_sizes, angles = torch.full((count, 2), math.log(0.8 * spacing)), torch.rand(count) * math.pi
    rates = [(centres, 0.1 * spacing), (log_sizes, 0.05), (angles, 0.1), (colours.contiguous(), 0.02)]
    trained = [each.to(photo.device).requires_grad_() for each, _ in rates]
    optimiser = torch.optim.Adam([{"params": each, "lr": rate} for each, (_, rate) in zip(trained, rates, strict=True)])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    centres, log_sizes, angles, colours = trained
    for _ in range(steps + 1):
        picture = render(centres, log_sizes.exp(), angles, colours, height, width)
        yield picture.detach()
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(picture, photo).backward()
        optimiser.step()
        schedule.step()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photo", nargs="?", type=Path, default=ASTRONAUT, help="any image that Pillow reads")
    parser.add_argument("-o", "--output", type=Path, default="splats", help="a folder (default: %(default)s)")
    parser.add_argument("--splats", type=positive, default=4000, help="default: %(default)s")
    parser.add_argument("--steps", type=positive, default=300, help="default: %(default)s")
    parser.add_argument("--size", type=positive, default=256, help="the longer side at most (default: %(default)s)")
    options = parser.parse_args()
    paths = [options.output / f"{name}.png" for name in ("fitted", "progress")]
    try:
        photo = torch.from_numpy(read_planes(options.photo))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        sys.exit(f"cannot read {options.photo}: {error}")
    if any(path.exists() and path.samefile(options.photo) for path in paths):
        sys.exit(f"a result would replace {options.photo}; choose another folder with -o")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"cannot write to {options.output}: {error}")

    shape = [math.ceil(side * min(options.size / max(photo.shape[1:]), 1)) for side in photo.shape[1:]]
    photo = torch.nn.functional.adaptive_avg_pool2d(photo, shape).to("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{options.splats} splats for {shape[1]} x {shape[0]} pixels, on {photo.device}")
    torch.manual_seed(0)
    shown = {0, *[round(options.steps ** (stage / (STAGES - 2))) for stage in range(STAGES - 1)]}
    strip, start = [], time.perf_counter()
    for step, picture in enumerate(fit(photo, options.splats, options.steps)):
        if step in shown:
            psnr = -10 * torch.nn.functional.mse_loss(picture, photo).log10()
            print(f"step {step:4}  PSNR {psnr:4.1f} dB  after {time.perf_counter() - start:4.1f} s")
            strip.append(picture)
    try:
        for path, planes in zip(paths, (strip[-1], torch.cat([*strip, photo], 2)), strict=True):
            write_planes(path, planes.cpu().numpy())
    except OSError as error:
        sys.exit(f"cannot write to {options.output}: {error}")
    print("Wrote", *paths)


if __name__ == "__main__":
    main()
