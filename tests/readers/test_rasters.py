"""Every depth, layout and kind of colour of TIFF and BMP is read right, or refused by name."""

import io
import itertools
import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, PngImagePlugin

from orbitlib.errors import UnusableImage
from orbitlib.readers.images.decoding import decode_channels

LEVELS = np.random.default_rng(0).random((19, 21, 5))


def read(content):
    """The picture as (H, W, 3), or the reason for refusing it."""
    try:
        return torch.stack(list(decode_channels(content)), 2).numpy()
    except UnusableImage as error:
        return str(error)


def packed(values, bits):
    """Rows of integers, each padded to whole bytes."""
    digits = (values.reshape(len(values), -1, 1) >> np.arange(bits)[::-1]) & 1
    return np.packbits(digits.reshape(len(values), -1).astype(np.uint8), axis=1)


def tiff(samples, bits, photometric, order="<", planar=False, deflate=False, number=1, **more):
    """By the letter of TIFF 6.0, with a strip to each plane."""
    height, width, count = samples.shape
    planes = [samples[..., [n]] for n in range(count)] if planar else [samples]
    kind = f"{order}{'uif'[number - 1]}{bits // 8}"
    strips = [
        (p.astype(kind) if bits in (8, 16, 32, 64) else packed(p, bits)).tobytes() for p in planes
    ]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    sizes = list(map(len, strips))
    tags = {256: [width], 257: [height], 258: [bits] * count, 259: [8 if deflate else 1]}
    tags |= {262: [photometric], 273: np.cumsum([8, *sizes[:-1]]), 277: [count], 278: [height]}
    tags |= {279: sizes, 284: [1 + planar], 339: [number] * count}
    tags |= {int(tag[1:]): values for tag, values in more.items() if len(values)}
    body, directory = b"".join(strips) + bytes(sum(sizes) % 2), struct.pack(f"{order}H", len(tags))
    for tag, values in sorted(tags.items()):
        field = np.array(values, f"{order}u2").tobytes()
        if len(field) > 4:
            field, body = struct.pack(f"{order}I", 8 + len(body)), body + field
        directory += struct.pack(f"{order}HHI4s", tag, 3, len(values), field)
    magic = b"II*\0" if order == "<" else b"MM\0*"
    return magic + struct.pack(f"{order}I", 8 + len(body)) + body + directory + bytes(4)


def case(photometric, bits, number, extra):
    """Samples, further tags, and what a viewer shows."""
    count = {2: 3, 5: 4, 6: 3}.get(photometric, 1)
    top = 1 if number == 3 else 2**bits - 1 if number == 1 else 2 ** (bits - 1) - 1
    levels = LEVELS[..., : count + len(extra)].copy()
    if extra == (1,):
        levels[..., :-1] *= levels[..., -1:]
    samples = levels if number == 3 else (levels * min(top, 2**62)).round().astype(np.int64)
    levels, tags = samples / top, {"t338": extra}
    alpha = levels[..., -1:] if extra in [(1,), (2,)] else 1
    shown = levels[..., :count] / (np.maximum(alpha, 1e-9) if extra == (1,) else 1)
    if photometric == 0:
        shown = 1 - shown
    elif photometric == 3:
        palette = np.random.default_rng(1).integers(0, 65536, (3, 2**bits))
        shown, tags["t320"] = palette.T[samples[..., 0]] / 65535, palette.ravel()
    elif photometric == 5:
        shown = (1 - shown[..., :3]) * (1 - shown[..., 3:])
    elif photometric == 6:
        y, cb, cr = (shown - [0, 128 / 255, 128 / 255]).transpose(2, 0, 1)
        rgb = [y + 1.402 * cr, y - 0.344136 * cb - 0.714136 * cr, y + 1.772 * cb]
        shown, tags["t530"] = np.dstack(rgb).clip(0, 1), [1, 1]
    return samples, tags, np.broadcast_to(shown * alpha + 1 - alpha, (*samples.shape[:2], 3))


DEPTHS = [(b, 1) for b in (1, 2, 4, 6, 8, 10, 12, 14, 16, 24, 32)] + [
    (8, 2),
    (16, 2),
    (16, 3),
    (32, 3),
    (64, 3),
]
EVERYDAY = {
    (0, 1),
    (0, 8),
    (0, 16),
    (1, 1),
    (1, 4),
    (1, 8),
    (1, 12),
    (1, 16),
    (1, 32),
    (2, 8),
    (2, 16),
    (3, 8),
    (5, 8),
    (6, 8),
}


@pytest.mark.parametrize("photometric", [0, 1, 2, 3, 5, 6])
def test_tiff(photometric):
    wrong = []
    layouts = itertools.product(DEPTHS, [(), (0,), (1,), (2,)], "<>", [False, True], [False, True])
    for (bits, number), extra, order, planar, deflate in layouts:
        if photometric == 3 and (bits > 12 or number > 1 or extra == (1,)):
            continue
        samples, tags, shown = case(photometric, bits, number, extra)
        found = read(tiff(samples, bits, photometric, order, planar, deflate, number, **tags))
        if isinstance(found, str):
            is_everyday = (photometric, bits) in EVERYDAY and (number, extra, order) == (1, (), "<")
            is_everyday &= not (planar and photometric == 6)
            is_right = found.startswith(f"unsupported TIFF: {bits}-bit") and not is_everyday
        else:
            is_right = np.abs(found - shown).max() < 0.02
        wrong += [(bits, number, extra, order, planar, deflate, str(found)[:50])] * (not is_right)
    assert not wrong, "\n".join(map(str, wrong))


@pytest.mark.parametrize(
    "options",
    [
        {"tile": (16, 16)},
        {"rowsperstrip": 3},
        {"bigtiff": True},
        {"compression": "zlib", "predictor": True},
    ],
)
@pytest.mark.parametrize("planar", ["contig", "separate"])
@pytest.mark.parametrize("kind", [np.uint8, np.uint16])
def test_tiff_as_tifffile_writes_it(options, planar, kind):
    pixels = (LEVELS[..., :3] * np.iinfo(kind).max).astype(kind)
    stored = pixels.transpose(2, 0, 1) if planar == "separate" else pixels
    tifffile.imwrite(
        file := io.BytesIO(), stored, photometric="rgb", planarconfig=planar, **options
    )
    assert read(file.getvalue()) == pytest.approx(LEVELS[..., :3], abs=0.005)


def test_tiff_in_lab_is_grey_where_a_and_b_are_zero_and_red_along_a():
    lab = np.array([[[128, 0, 0], [136, 80, 67]]])
    assert read(tiff(lab, 8, 8))[0] == pytest.approx(
        np.array([[0.468] * 3, [0.98, 0, 0]]), abs=0.05
    )


def test_a_turned_tiff_of_twelve_bits_and_a_palette_of_eight():
    greys = (LEVELS[..., :1] * 4095).astype(int)
    assert read(tiff(greys, 12, 1, t274=[6]))[..., 0] == pytest.approx(
        np.rot90(greys[..., 0], -1) / 4095
    )
    found = read(tiff(np.array([[[0], [1]]]), 1, 3, t320=[255, 0, 0, 51, 0, 255]))
    assert found[0] == pytest.approx(np.array([[1, 0, 0], [0, 0.2, 1]]))


def bmp(values, bits, palette=(), masks=(), header=40, top_down=False, rle=False):
    height, width = values.shape
    if rle:  # each pixel as a run of one
        rows = [
            b"".join(bytes([1, v << (8 - bits)]) for v in row) + b"\0\0" for row in values.tolist()
        ]
    else:
        as_bytes = values.astype("<u4").view(np.uint8).reshape(height, width, 4)[..., : bits // 8]
        rows = packed(values, bits) if bits < 8 else as_bytes.reshape(height, -1)
        rows = [row.tobytes() + bytes(-len(row) % 4) for row in rows]
    body = b"".join(rows if top_down else rows[::-1]) + b"\0\1" * rle
    if header == 12:
        info = struct.pack("<IHHHH", 12, width, height, 1, bits)
    else:
        compression = (1 if bits == 8 else 2) if rle else 3 if masks else 0
        size = (header, width, -height if top_down else height, 1, bits, compression, len(body))
        info = struct.pack("<IiiHHII8xI4x", *size, len(palette))
        info = (info + np.array(masks[: 3 if header == 40 else 4], "<u4").tobytes()).ljust(
            header, b"\0"
        )
    info += b"".join(bytes(colour[::-1]) + bytes(header > 12) for colour in palette)
    return b"BM" + struct.pack("<I4xI", 14 + len(info + body), 14 + len(info)) + info + body


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
@pytest.mark.parametrize("colours", ["any", "black and white", "first greys"])
def test_bmp_with_a_palette(bits, colours):
    palette = {
        "any": np.random.default_rng(2).integers(0, 256, (2**bits, 3)),
        "black and white": np.array([[0] * 3, [255] * 3]),
        "first greys": np.repeat(np.arange(2**bits)[:, None], 3, axis=1),
    }[colours]
    values = (LEVELS[..., 0] * len(palette)).astype(int)
    layouts = [{}, {"top_down": True}, {"header": 124}] + [{"rle": True}] * (bits > 2)
    for layout in layouts + [{"header": 12}] * (len(palette) == 2**bits):
        found = read(bmp(values, bits, palette.tolist(), **layout))
        if bits == 2:
            assert found == "unsupported BMP pixel depth (2)"
        else:
            assert found == pytest.approx(palette[values] / 255, abs=1e-6), layout


@pytest.mark.parametrize(
    ("bits", "masks", "declared"),
    [
        (16, (0x7C00, 0x3E0, 0x1F), False),
        (16, (0xF800, 0x7E0, 0x1F), True),
        (16, (0x7C00, 0x3E0, 0x1F, 0x8000), True),
        (16, (0xF00, 0xF0, 0xF, 0xF000), True),
        (24, (0xFF0000, 0xFF00, 0xFF), False),
        (32, (0xFF0000, 0xFF00, 0xFF), False),
        (32, (0xFF0000, 0xFF00, 0xFF), True),
        (32, (0xFF0000, 0xFF00, 0xFF, 0xFF000000), True),
        (32, (0x3FF00000, 0xFFC00, 0x3FF), True),
        (32, (0x3FF, 0xFFC00, 0x3FF00000, 0xC0000000), True),
        (32, (0xFFE00000, 0x1FFC00, 0x3FF), True),
    ],
)
@pytest.mark.parametrize("opacity", [0, 1])
def test_bmp_in_true_colour(bits, masks, declared, opacity):
    units = np.array([mask & -mask for mask in masks])
    tops = np.array(masks) // units
    parts = (
        (LEVELS[..., : len(masks)] * [1, 1, 1, opacity][: len(masks)] * tops).round().astype(int)
    )
    content = bmp(parts @ units, bits, masks=masks * declared, header=124 if masks[3:] else 40)
    alpha = (parts / tops)[..., 3:] if masks[3:] and opacity else 1
    wanted = (parts / tops)[..., :3] * alpha + 1 - alpha
    assert read(content) == pytest.approx(wanted, abs=0.005)
    assert read(content[:-9]).startswith("corrupt or truncated")


@pytest.mark.parametrize("bits", [48, 64])
@pytest.mark.parametrize("top_down", [False, True])
def test_bmp_in_linear_light(bits, top_down):
    def content(levels):
        rows = [row.astype("<u2").tobytes() for row in levels[:: 1 if top_down else -1]]
        body = b"".join(row + bytes(-len(row) % 4) for row in rows)
        size = (40, levels.shape[1], len(levels) * (-1 if top_down else 1), 1, bits)
        return b"BM" + struct.pack("<I4xIIiiHH24x", 54 + len(body), 54, *size) + body

    colours = LEVELS[..., :3] * 0.9 + 0.1
    light = np.dstack([((colours[..., ::-1] + 0.055) / 1.055) ** 2.4, np.ones(colours.shape[:2])])
    light = light[..., : bits // 16]
    assert read(content((light * 8192).round())) == pytest.approx(colours, abs=0.005)
    assert read(content((light * 65535).round())).startswith("unknown brightness scale")


@pytest.mark.parametrize("top", [15, 255, 1023, 65535])
@pytest.mark.parametrize("kind", [2, 3, 5, 6])
def test_netpbm(kind, top):
    values = (LEVELS[..., : 3 if kind % 3 == 0 else 1] * top).round().astype(int)
    body = " ".join(map(str, values.ravel())).encode() + b"\n"
    body = values.astype(">u2" if top > 255 else "u1").tobytes() if kind > 3 else body
    found = read(f"P{kind}\n# a comment\n21 19\n{top}\n".encode() + body)
    assert found == pytest.approx(np.broadcast_to(values / top, found.shape), abs=0.003)


def test_a_bitmap_in_netpbm_has_one_for_black():
    assert (
        read(b"P1 2 1 1 0\n")[0, :, 0].tolist() == read(b"P4 2 1\n\x80")[0, :, 0].tolist() == [0, 1]
    )


def test_avif_and_a_png_with_much_beside_its_pixels():
    image = Image.fromarray(pixels := (LEVELS[..., :3] * 255).astype(np.uint8))
    (text := PngImagePlugin.PngInfo()).add_text("Comment", "edited " * 2**19, zip=True)
    (endless := PngImagePlugin.PngInfo()).add_text("Comment", "x" * 2**26 + "x", zip=True)
    for kind, options, tolerance in [
        ("PNG", {"pnginfo": text}, 1e-6),
        ("PNG", {"icc_profile": bytes(2**22)}, 1e-6),
        ("AVIF", {"quality": 100, "subsampling": "4:4:4"}, 0.03),
    ]:
        image.save(file := io.BytesIO(), kind, **options)
        assert read(file.getvalue()) == pytest.approx(pixels / 255, abs=tolerance)
    image.save(file := io.BytesIO(), "PNG", pnginfo=endless)
    assert "64 MiB of text" in read(file.getvalue())


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}, {"metadata": None}])
@pytest.mark.parametrize("kind", [np.uint8, np.uint16])
def test_channels_on_pages_are_never_read_as_one_grey(options, kind):
    channels = np.moveaxis(255 * LEVELS[..., :3], 2, 0).astype(kind)
    tifffile.imwrite(file := io.BytesIO(), channels, photometric="minisblack", **options)
    assert "several grey pages" in read(file.getvalue())


@pytest.mark.parametrize(("step", "kind"), [(2, 0), (1, 1)])
def test_a_preview_is_no_second_channel(step, kind):
    greys = (255 * LEVELS[..., 0]).astype(np.uint8)
    with tifffile.TiffWriter(file := io.BytesIO()) as pages:
        pages.write(greys)
        pages.write(greys[::step, ::step] // 2, subfiletype=kind)
    assert np.allclose(read(file.getvalue())[..., 0], greys / 255)


@pytest.mark.parametrize("bits", [10, 12])
def test_few_bits_in_16_bit_colours_are_not_rounded_to_black(bits):
    levels = (LEVELS[..., :3] * 2**bits).astype(">u2")
    header = struct.pack(">IIBBBBB", 21, 19, 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in levels))
    png = io.BytesIO()
    for chunk in ((b"IHDR", header), (b"IDAT", rows), (b"IEND", b"")):
        PngImagePlugin.putchunk(png, *chunk)
    for content in (tiff(levels, 16, 2), b"\x89PNG\r\n\x1a\n" + png.getvalue()):
        assert f"rounded to {2 ** (bits - 8)} levels" in read(content)
