"""Clouds of many columns that known motions make: turned pictures, shifted patterns, a gait."""

import os
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import affine_transform, gaussian_filter
from sklearn.datasets import load_digits, load_sample_images


def photographs(count: int, folder: str | Path | None = None) -> list[Image.Image]:
    """Grey photographs, spread over `folder` or over `caltech101` in ORBIT_TEST_DATA.

    Without either, they are crops of the two that scikit-learn ships.
    """
    folder = Path(folder or Path(os.environ.get("ORBIT_TEST_DATA", ""), "caltech101"))
    files = sorted(f for f in folder.rglob("*") if f.suffix.lower() in (".jpg", ".jpeg", ".png"))
    if not files:
        return shipped_photographs(count)
    return [Image.open(files[i * len(files) // count]).convert("L") for i in range(count)]


def shipped_photographs(count: int) -> list[Image.Image]:
    """Square grey crops of scikit-learn's two photographs."""
    whole = [Image.fromarray(pixels).convert("L") for pixels in load_sample_images().images]
    corners = np.random.default_rng(0).integers((384, 171), size=(count, 2))
    return [whole[i % 2].crop((x, y, x + 256, y + 256)) for i, (x, y) in enumerate(corners)]


def turned(picture: Image.Image, degrees: np.ndarray, side: int = 24) -> np.ndarray:
    """A row for each angle: the pixels, from 0 to 1, in a disc of the picture turned by it."""
    large = picture.convert("L").resize((4 * side, 4 * side))
    disc = np.hypot(*(np.indices((side, side)) - (side - 1) / 2)) < side / 2 - 1
    views = (large.rotate(angle, Image.Resampling.BICUBIC) for angle in degrees)
    small = (view.resize((side, side), Image.Resampling.LANCZOS) for view in views)
    return np.stack([np.asarray(view)[disc] / 255 for view in small])


def pattern(seed: int, side: int = 16, blur: float = 1.5) -> np.ndarray:
    """A random square that tiles the plane, smooth over `blur` pixels, with a deviation of 0.2."""
    tile = gaussian_filter(np.random.default_rng(seed).normal(size=(side, side)), blur, mode="wrap")
    return 0.5 + 0.2 * (tile - tile.mean()) / tile.std()


def shifted(tile: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """A row for each of `shifts` (n, tile.ndim), which are shares of the tile's sides and wrap."""
    cycles = np.stack(np.meshgrid(*(np.fft.fftfreq(n, 1 / n) for n in tile.shape), indexing="ij"))
    spectra = np.fft.fftn(tile) * np.exp(-2j * np.pi * np.tensordot(shifts, cycles, 1))
    return np.fft.ifftn(spectra, axes=range(1, tile.ndim + 1)).real.reshape(len(shifts), -1)


def moved_digit(degrees: np.ndarray, shifts: np.ndarray, index: int = 3) -> np.ndarray:
    """One of scikit-learn's digits on 28 × 28 pixels, turned and then shifted by (n, 2) pixels."""
    digit = np.pad(np.kron(load_digits().images[index] / 16, np.ones((2, 2))), 6)
    digit, middle, rows = gaussian_filter(digit, 1.0), np.full(2, 13.5), []
    for angle, shift in zip(np.radians(degrees), shifts, strict=True):
        turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        rows.append(affine_transform(digit, turn, middle - turn @ (middle + shift)).ravel())
    return np.stack(rows)


def gait(phases: np.ndarray, joints: int = 30, seed: int = 0) -> np.ndarray:
    """Joint angles at `phases`, in radians. Each joint swings once a cycle, briefly or slowly."""
    generator = np.random.default_rng(seed)
    peaks, sharpness = generator.uniform(0, 2 * np.pi, joints), generator.uniform(0.5, 6, joints)
    hurried = phases + 0.6 * np.sin(phases)
    return np.exp(sharpness * (np.cos(hurried[:, None] - peaks) - 1))


def angle_errors(turns: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    """How many degrees `turns` are from the truth, in their better direction and from any start."""
    gaps = [np.exp(2j * np.pi * (turns + sign * degrees / 360)) for sign in (1, -1)]
    best = max(gaps, key=lambda each: abs(each.mean()))
    return np.abs(np.angle(best * best.mean().conjugate(), deg=True))
