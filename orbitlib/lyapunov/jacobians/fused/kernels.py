"""The Triton kernels. Maps are (image, row, column, channel), and a mask is one bit an entry.

On float32 maps a kernel computes the trajectory and writes the masks. On float16 maps it carries a
tangent and reads them. `rows[n]` says which image's masks belong to map n, so that an image can
leave the batch without any mask being copied.
"""

import triton
import triton.language as tl

# Triton compiles a kernel again when an integer argument turns to 1 or to a multiple of 16.
_SIZES = ["pixels", "height", "width", "out_height", "out_width"]
_GEOMETRY = ["taps_down", "taps_across", "stride_down", "stride_across", "top", "left", "dilation"]
_PLACEMENT = ["y_height", "y_width", "step", "first_row", "first_column"]
_RECIPROCALS = ["by_area", "by_width", "by_channels", "by_taps", "by_tiles"]
_SHUT = tl.constexpr(9)


def reciprocal(divisor: int) -> int:
    """A multiplier in the low word and a shift in the high one, which divide any number below 2³¹
    (Granlund and Montgomery, 1994). A GPU has no instruction for integer division, and the
    compiler's substitute would make up a third of the kernel."""
    shift = 31 + (divisor - 1).bit_length()
    return shift << 32 | -(-(2**shift) // divisor)


@triton.jit
def _quotient(number: tl.tensor, by: tl.tensor) -> tl.tensor:
    product = number.to(tl.uint32).to(tl.uint64) * by.to(tl.uint32).to(tl.uint64)
    return (product >> (by >> 32).to(tl.uint64)).to(tl.int32)


@triton.jit(do_not_specialize=[*_SIZES, *_GEOMETRY, *_PLACEMENT, *_RECIPROCALS, "pitch"])
def convolve(
    x: tl.tensor,
    y: tl.tensor,
    onto: tl.tensor,
    bits: tl.tensor,
    rows: tl.tensor,
    peaks: tl.tensor,
    high: tl.tensor,
    low: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    onto_scale: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    y_height: tl.tensor,
    y_width: tl.tensor,
    channels: tl.tensor,
    outputs: tl.tensor,
    taps_down: tl.tensor,
    taps_across: tl.tensor,
    stride_down: tl.tensor,
    stride_across: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    dilation: tl.tensor,
    step: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    by_area: tl.tensor,
    by_width: tl.tensor,
    by_channels: tl.tensor,
    by_taps: tl.tensor,
    by_tiles: tl.tensor,
    POINTWISE: tl.constexpr,
    PIXELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """y = mask ⊙ (scale · (weights ∗ x) + onto_scale · onto), as an implicit matrix product.

    The weights are `high` + `low`, shaped (outputs, taps down, taps across, channels). Result pixel
    (i, j) goes to y[first_row + i · step, first_column + j · step]. `peaks` holds each image's
    largest |x|, and is given for the trajectory alone. A `POINTWISE` filter takes each pixel of y
    from the same pixel of x.
    """
    # Neighbouring programs share their pixels of x, which then come from the L2 cache.
    band = _quotient(tl.program_id(0), by_tiles)
    pixel = band * PIXELS + tl.arange(0, PIXELS)
    first_output = (tl.program_id(0) - band * (outputs // OUTPUTS)) * OUTPUTS
    output, channel = first_output + tl.arange(0, OUTPUTS), tl.arange(0, CHANNELS)
    live = (pixel < pixels)[:, None]
    pixel = tl.minimum(pixel, pixels - 1)
    image = _quotient(pixel, by_area)
    place, source, target = pixel - image * (out_height * out_width), pixel, pixel
    if not POINTWISE:
        i = _quotient(place, by_width)
        j = place - i * out_width
        row, column = i * stride_down - top, j * stride_across - left
        source = (image * height + row) * width + column
        place = (i * step + first_row) * y_width + j * step + first_column
        target = image * (y_height * y_width) + place
    window = x + tl.multiple_of(source.to(tl.int64) * pitch, 8)[:, None] + channel[None, :]
    length = taps_down * taps_across * channels
    taps = tl.multiple_of(output * length, 16)[None, :] + channel[:, None]
    if bits is not None:
        first_word = (tl.load(rows + image) * (y_height * y_width) + place) * (outputs // 32)
        words = bits + (first_word + first_output // 32)[:, None] + tl.arange(0, OUTPUTS // 32)
        if peaks is None:
            mask = tl.load(words)  # it arrives while the products run
    if peaks is not None:
        # The power of two that brings an image's peak to 2¹⁴, near the top of float16's range.
        exponent = tl.maximum(tl.load(peaks + image).to(tl.int32, bitcast=True) >> 23, 15) & 255
        lift = ((268 - exponent) << 23).to(tl.float32, bitcast=True)[:, None]

    total = tl.zeros((PIXELS, OUTPUTS), tl.float32)
    for chunk in range(length // CHANNELS):
        at = chunk * CHANNELS
        if POINTWISE:
            values = tl.load(window + at)
        else:
            tap = _quotient(at, by_channels)
            tap_row = _quotient(tap, by_taps)
            down, across = tap_row * dilation, (tap - tap_row * taps_across) * dilation
            # Without its sign, a negative number is beyond the far edge.
            inside = (row + down).to(tl.uint32) < height
            inside &= (column + across).to(tl.uint32) < width
            shift = tl.multiple_of((down * width + across) * pitch + at - tap * channels, 8)
            values = tl.load(window + shift, inside[:, None], 0.0)
        weights = tl.load(high + taps + at)
        if peaks is None:
            total = tl.dot(values, weights, total)
        else:
            # Three products of high and low float16 halves have the accuracy of float32.
            values *= lift
            upper = values.to(tl.float16)
            part = tl.dot((values - upper.to(tl.float32)).to(tl.float16), weights)
            part = tl.dot(upper, tl.load(low + taps + at), part)
            # Tensor cores round a running sum toward zero, so the long sum is kept outside them.
            # Without the product, the compiler would move the sum back in.
            total += tl.dot(upper, weights, part) * scale

    entry = (target.to(tl.int64) * outputs)[:, None] + output[None, :]
    if peaks is None:
        total *= scale
    else:
        total = total * (1.0 / lift) + tl.load(bias + output)[None, :]
    if onto is not None:
        total += tl.load(onto + entry).to(tl.float32) * onto_scale
    if bits is not None:
        if peaks is None:
            ones = mask[:, :, None] & (1 << tl.arange(0, 32))[None, None, :]
            total = tl.where(tl.reshape(ones, (PIXELS, OUTPUTS)) != 0, total, 0.0)
        else:
            ones = tl.reshape((total > 0).to(tl.int32), (PIXELS, OUTPUTS // 32, 32))
            tl.store(words, tl.sum(ones << tl.arange(0, 32)[None, None, :], 2), live)
            total = tl.where(total <= 0, 0.0, total)  # unlike a maximum, this keeps a NaN
    tl.store(y + entry, total.to(y.dtype.element_ty), live)


@triton.jit(do_not_specialize=_SIZES)
def pool(
    wide: tl.tensor,
    narrow: tl.tensor,
    chosen: tl.tensor,
    rows: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    channels: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A ReLU and a 3×3 max pool at stride 2. `chosen` is the winning tap, or 9 if none is open."""
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    live = (pixel < pixels)[:, None]
    pixel = tl.minimum(pixel, pixels - 1).to(tl.int64)
    area = out_height * out_width
    image, i, j = pixel // area, pixel % area // out_width, pixel % out_width
    choices = chosen + ((tl.load(rows + image) * area + pixel % area) * channels)[:, None] + channel
    is_trajectory: tl.constexpr = wide.dtype.element_ty == tl.float32
    best = tl.zeros((PIXELS, CHANNELS), wide.dtype.element_ty)
    winner = tl.full((PIXELS, CHANNELS), _SHUT, tl.int8) if is_trajectory else tl.load(choices)
    for tap in tl.static_range(9):
        row, column = 2 * i - 1 + tap // 3, 2 * j - 1 + tap % 3
        inside = ((row >= 0) & (row < height) & (column >= 0) & (column < width))[:, None]
        source = (((image * height + row) * width + column) * channels)[:, None] + channel
        value = tl.load(wide + source, inside, 0.0)
        if is_trajectory:
            winner = tl.where((value > best) | (value != value), tap, winner).to(tl.int8)
        best = tl.where(winner == tap, value, best)
    if is_trajectory:
        tl.store(choices, winner, live)
    tl.store(narrow + (pixel * channels)[:, None] + channel, best, live)


@triton.jit(do_not_specialize=_SIZES)
def unpool(
    wide: tl.tensor,
    narrow: tl.tensor,
    chosen: tl.tensor,
    rows: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    channels: tl.tensor,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The pool's transpose. Each 2×2 cell of `wide` gathers from the four windows that reach it,
    which needs no atomic additions and so repeats exactly."""
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    live = pixel < pixels
    pixel = tl.minimum(pixel, pixels - 1).to(tl.int64)
    area = out_height * out_width
    image, i, j = pixel // area, pixel % area // out_width, pixel % out_width
    first_choice = tl.load(rows + image) * area
    for down in tl.static_range(2):
        for across in tl.static_range(2):
            total = tl.zeros((PIXELS, CHANNELS), tl.float32)
            for below in tl.static_range(down + 1):
                for beside in tl.static_range(across + 1):
                    inside = ((i + below < out_height) & (j + beside < out_width))[:, None]
                    place = (i + below) * out_width + j + beside
                    choices = chosen + ((first_choice + place) * channels)[:, None] + channel
                    source = narrow + ((image * area + place) * channels)[:, None] + channel
                    tap = (down + 1 - 2 * below) * 3 + across + 1 - 2 * beside
                    won = tl.load(choices, inside, _SHUT) == tap
                    total += tl.where(won, tl.load(source, inside, 0.0).to(tl.float32), 0.0)
            row, column = 2 * i + down, 2 * j + across
            target = (((image * height + row) * width + column) * channels)[:, None] + channel
            exists = (live & (row < height) & (column < width))[:, None]
            tl.store(wide + target, total.to(wide.dtype.element_ty), exists)
