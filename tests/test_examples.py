"""The examples run as a user would run them. They check their own numbers; this checks their files and refusals."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import opwright as ow

SCRIPT = Path(__file__).parents[1] / "examples/photo_filters.py"
NOISE = np.random.default_rng(0).integers(0, 256, (21, 34, 4), np.uint8)


@pytest.fixture(scope="module")
def example():
    spec = importlib.util.spec_from_file_location("photo_filters", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def run_example(example, tmp_path, monkeypatch):
    def run(*args):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, *args])
        example.main()

    return run


@pytest.mark.parametrize("name", ["numpy_sin", "triton_scale_mul"])
def test_kernels_written_elsewhere(name):
    if name.startswith("triton") and not (ow.accelerator_count() and importlib.util.find_spec("triton")):
        pytest.skip("needs a GPU and Triton")
    done = subprocess.run([sys.executable, SCRIPT.with_stem(name)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "gradient   passed" in done.stdout


def test_the_default_photograph(tmp_path):
    done = subprocess.run([sys.executable, SCRIPT], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    pictures = {path.name: np.asarray(Image.open(path)) for path in (tmp_path / "filtered").iterdir()}
    shapes = {name: picture.shape for name, picture in pictures.items()}
    assert shapes == {"blur.png": (512, 512, 3), "edges.png": (512, 512), "histogram.png": (256, 512)}
    assert all(picture.std() > 20 for picture in pictures.values())


def over_white(pixels):
    return np.squeeze(255 + (pixels[..., :-1] - 255.0) * (pixels[..., -1:] / 255))


@pytest.mark.parametrize(
    ("name", "pixels", "seen"),
    [
        ("grey.png", NOISE[..., 0], NOISE[..., 0]),
        ("grey-alpha.png", NOISE[..., :2], over_white(NOISE[..., :2])),
        ("rgba.png", NOISE, over_white(NOISE)),
        ("16-bit.png", NOISE[..., 0].astype(np.uint16) * 257, NOISE[..., 0]),
        ("float.tiff", NOISE[..., 0] / np.float32(255), NOISE[..., 0]),
        ("one-bit.png", NOISE[..., 0] > 127, 255 * (NOISE[..., 0] > 127)),
        ("palette.gif", NOISE[..., :3] // 128 * 255, NOISE[..., :3] // 128 * 255),
        ("one-pixel.png", NOISE[:1, :1, :3], NOISE[:1, :1, :3]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_kinds_of_image(run_example, tmp_path, name, pixels, seen):
    Image.fromarray(pixels).save(tmp_path / name)
    run_example(name, "-o", "out")
    expected = ndimage.gaussian_filter(seen.astype(float), 2, mode="nearest", radius=6, axes=(0, 1))
    np.testing.assert_allclose(np.asarray(Image.open(tmp_path / "out/blur.png")), expected, atol=1.1)


def test_a_wrong_filter_fails(example, run_example, monkeypatch):
    monkeypatch.setattr(example, "edges", lambda image: image)
    with pytest.raises(SystemExit, match="edges differs from SciPy"):
        run_example()


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["absent.png"], "cannot read absent.png"),
        (["text"], "cannot read text"),
        (["blur.png", "-o", "text"], "cannot write to text"),
        (["blur.png", "-o", "."], "would replace blur.png"),
    ],
)
def test_refusals(run_example, tmp_path, args, message):
    (tmp_path / "text").write_text("not a picture")
    Image.fromarray(NOISE).save(tmp_path / "blur.png")
    with pytest.raises(SystemExit, match=message):
        run_example(*args)
    assert np.array_equal(Image.open(tmp_path / "blur.png"), NOISE)


def test_gaussian_splats(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    splats = importlib.import_module("gaussian_splats")
    monkeypatch.setattr(sys, "argv", ["", "-o", str(tmp_path), "--size", "40", "--splats", "150", "--steps", "60"])
    splats.main()
    fitted, strip = (np.asarray(Image.open(tmp_path / f"{name}.png"), float) for name in ("fitted", "progress"))
    first, *_, last, photo = np.split(strip, 7, axis=1)
    assert np.array_equal(fitted, last) and photo.std() > 50
    assert np.abs(last - photo).mean() < 20 < np.abs(first - photo).mean()
    assert "step   60  PSNR" in capsys.readouterr().out
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "fitted.png"), "-o", str(tmp_path)])
    with pytest.raises(SystemExit, match="would replace"):
        splats.main()
