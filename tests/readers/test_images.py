import csv
import io

import numpy as np
import pytest
from PIL import Image

from orbitlib import InputError, read_image


def levels(path):
    return read_image(path).permute(1, 2, 0).numpy() * 255


def test_awkward_images_read_as_their_twins(shared_data):
    with (shared_data / "images.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert {row["file"] for row in rows} == {p.name for p in (shared_data / "images").iterdir()}
    for row in rows:
        image = levels(shared_data / "images" / row["file"])
        assert f"{image.shape[1]}x{image.shape[0]}" == row["upright_wxh"], row["file"]
        if row["twin"]:
            gap = np.abs(image - levels(shared_data / "images" / row["twin"])).mean()
            assert gap == pytest.approx(float(row["twin_mean_abs_diff_0_255"]), abs=0.1), row
        if statistics := row["grey16_min_max_mean"]:
            deep = image.astype(float) * 257
            truth = [float(number) for number in statistics.split(",")]
            assert [deep.min(), deep.max(), deep.mean()] == pytest.approx(truth, abs=0.02), row


@pytest.fixture
def pixels():
    return np.random.default_rng(0).integers(0, 256, (5, 7, 4), dtype=np.uint8)


@pytest.mark.parametrize("name", ["a.PNG", "a.Bmp", "a.tiff", "a.webp", "png-named.jpg"])
def test_lossless_formats_keep_every_level(tmp_path, pixels, name):
    kind = "PNG" if name.endswith("jpg") else None
    Image.fromarray(pixels[..., :3]).save(tmp_path / name, kind, lossless=True)
    assert np.allclose(levels(tmp_path / name), pixels[..., :3], atol=1e-3)


def test_alpha_is_laid_over_white(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "a.png")
    alpha = pixels[..., 3:] / 255
    truth = pixels[..., :3] * alpha + 255 * (1 - alpha)
    assert np.allclose(levels(tmp_path / "a.png"), truth, atol=1e-3)


def test_a_transparent_palette_entry_is_white(tmp_path):
    image = Image.fromarray(np.array([[0, 1]], dtype=np.uint8))
    image.putpalette([10, 20, 30, 0, 0, 0])
    image.save(tmp_path / "a.gif", transparency=1, optimize=False)
    assert np.allclose(levels(tmp_path / "a.gif"), [[[10, 20, 30], [255, 255, 255]]], atol=1e-3)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_exif_orientation_is_applied_once(tmp_path, pixels, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels[..., :3]).save(tmp_path / f"a.{suffix}", exif=exif)
    assert np.allclose(levels(tmp_path / f"a.{suffix}"), np.rot90(pixels[..., :3], -1), atol=1e-3)


def test_sixteen_bit_grey_is_not_clipped(tmp_path):
    Image.fromarray(np.array([[0, 257, 65535]], dtype=np.uint16)).save(tmp_path / "a.png")
    assert np.allclose(levels(tmp_path / "a.png")[0].T, [0, 1, 255], atol=1e-3)


def encoded(image, kind):
    image.save(content := io.BytesIO(), kind)
    return content.getvalue()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: b"", "empty file"),
        (lambda: b"<html>", "not an image"),
        (lambda: encoded(Image.effect_noise((64, 64), 50), "JPEG")[:900], "truncated"),
        (lambda: encoded(Image.effect_noise((64, 64), 50), "PNG")[:900], "truncated"),
        (lambda: encoded(Image.new("1", (9001, 9000)), "PNG"), "80 megapixels"),
    ],
)
def test_an_unusable_file_is_named_with_its_cause(tmp_path, make, words):
    (tmp_path / "bad.jpg").write_bytes(make())
    with pytest.raises(InputError, match=rf"bad\.jpg: .*{words}"):
        read_image(tmp_path / "bad.jpg")
