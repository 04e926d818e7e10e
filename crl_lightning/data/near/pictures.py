"""Telling a copy of a picture from one that only looks like it."""

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial import KDTree
from torch import Tensor

from crl_lightning.augment.geometry import resize_into
from crl_lightning.data.indexing.unreadable import Unreadable
from crl_lightning.data.processes.parallel import cores_per_rank

if TYPE_CHECKING:  # the scan imports this module
    from crl_lightning.data.indexing.images import Images

SIDE = 32  # of a thumbnail
NEIGHBORS = 3
DECODED = 48, 48  # the least size at which a JPEG is decoded for it
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SCALE = 127  # a signature's length
_FLAT = 100  # the length of the coefficients of a pattern of about half a grey level
# Distances between signatures of length 1: of the amplitudes, which a shift hardly changes; of the
# coefficients after a shift of 3% of the side; and of those after resizing or recompressing alone.
_RADIUS, _SHIFTED, _UNSHIFTED = 0.2, 0.7, 0.06
_APPROXIMATION = 8  # keeps the search near linear, and misses about 1% of shifted copies
# What may remain of the detail after alignment. It is less among many images that look alike.
_RESIDUE, _RESIDUE_IN_A_CROWD = 0.2, 0.14
_CENTRES = torch.arange(3.0 - SIDE // 2, SIDE // 2 - 2, 2)  # of the pixels that are compared
(_SLOPES,) = torch.gradient(torch.eye(len(_CENTRES)), dim=0)
_MOST_WARP = torch.tensor([1.3, 1.3, 0.3, 0.3])  # in pixels: a shift, and a zoom at the edge
_BLUR, _MOST_GAIN, _NOISE_FLOOR, _ROUNDS = 0.9, 0.2, 7, 3
_HOPELESS = 0.5  # a residue that the last round of alignment does not bring within the limit
_PAIRS_AT_ONCE, _PAIRS_READ_AT_ONCE = 2**9, 2**17


def _waves() -> np.ndarray:
    """Return [pixels, 48]: the 24 slowest waves under a window, which ignore mean brightness."""
    taper = np.sin(np.pi * (np.arange(SIDE) + 0.5) / SIDE)
    window, (y, x) = np.outer(taper, taper).ravel(), np.indices((SIDE, SIDE)).reshape(2, -1)
    cycles = np.array([(v, u) for v in range(4) for u in range(-3, 4) if (v, u) > (0, 0)]).T
    waves = np.exp(-2j * np.pi * np.stack([y, x], axis=1) @ cycles / SIDE)
    waves = window[:, None] * (waves - np.average(waves, axis=0, weights=window))
    waves *= np.hypot(*cycles) ** 0.7  # or the slowest few would be all that counts
    return np.concatenate([waves.real, waves.imag], axis=1).astype(np.float32)


_WAVES = _waves()


def thumbnails(images: Images, rows: np.ndarray) -> np.ndarray:
    """Return grey thumbnails, uint8 [N, 32, 32]. An unreadable image's is black."""
    if images.pixels is not None:
        batch = torch.from_numpy(images.pixels[rows]).permute(0, 3, 1, 2)
        small = F.interpolate(batch, SIDE, mode="bilinear", antialias=True)
        colors = small.permute(0, 2, 3, 1).numpy()
    else:
        colors = np.zeros((len(rows), SIDE, SIDE, 3), np.uint8)
        images.items.announce(images.indices[rows].tolist())
        for target, row in zip(colors, rows.tolist(), strict=True):
            with suppress(Unreadable):  # training names it
                shrink_into(target, images.open(row, DECODED))
    return _grey(colors)


def shrink_into(target: np.ndarray, pixels: np.ndarray) -> None:
    """Fill in a thumbnail in colour, which is uint8 [32, 32, 3]."""
    if pixels.shape == target.shape:
        target[:] = pixels
    else:
        resize_into(target, np.require(pixels, requirements="W"))


def _grey(colors: np.ndarray) -> np.ndarray:
    grey = torch.from_numpy(colors).reshape(-1, 3).float() @ torch.from_numpy(_LUMA)
    return grey.round_().byte().view(-1, SIDE, SIDE).numpy()


def signatures(images: Images, rows: np.ndarray) -> np.ndarray:
    """Return int8 [N, 48]: Fourier coefficients, scaled to one length. A flat image has zeros."""
    return _signed(thumbnails(images, rows))


def sign(colors: np.ndarray) -> np.ndarray:
    """Return the signatures, int8 [N, 48], of thumbnails in colour."""
    return _signed(_grey(colors))


def _signed(small: np.ndarray) -> np.ndarray:
    grey = torch.from_numpy(small).flatten(1).float()
    coefficients = grey @ torch.from_numpy(_WAVES)
    lengths = coefficients.norm(dim=1, keepdim=True)
    return (_SCALE * coefficients / lengths).where(lengths > _FLAT, 0).round().char().numpy()


def pairs(
    signed: np.ndarray,
    asking: np.ndarray,
    at_hand: np.ndarray,
    read: Callable[[np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Return pairs [2, E] of copies with an entry among those `asking`, and their differences.

    `read` gives the thumbnails of entries that are `at_hand`. An earlier run's other images are
    known only by their signatures, which must then be very close.
    """
    amplitudes = np.hypot(*np.split(signed, 2, axis=1), dtype=np.float64)
    tree = KDTree(amplitudes, leafsize=32)
    asked = tree.indices[asking[tree.indices]]  # in the tree's order, which suits the cache
    _, found = tree.query(
        amplitudes[asked], NEIGHBORS + 1, _APPROXIMATION, 2, _SCALE * _RADIUS, cores_per_rank()
    )
    crowded = np.zeros(len(signed), bool)
    crowded[asked] = found[:, -1] < len(signed)
    places, columns = np.nonzero((found < len(signed)) & (found != asked[:, None]))
    proposed = np.unique(np.sort([asked[places], found[places, columns]], axis=0), axis=1)
    gaps = np.subtract(*signed[proposed], dtype=np.float32)
    differences = np.linalg.norm(gaps, axis=1) / _SCALE
    visible = at_hand[proposed].all(axis=0)
    alike = differences < np.where(visible, _SHIFTED, _UNSHIFTED)
    unsure = np.flatnonzero(alike & visible)
    for start in range(0, len(unsure), _PAIRS_READ_AT_ONCE):
        part = unsure[start : start + _PAIRS_READ_AT_ONCE]
        entries, places = np.unique(proposed[:, part], return_inverse=True)
        small, blocks = torch.from_numpy(read(entries)), torch.from_numpy(places.reshape(2, -1))
        residues = [residue(*small[block].float()) for block in blocks.split(_PAIRS_AT_ONCE, 1)]
        differences[part] = torch.cat(residues).numpy()
    limits = np.where(crowded[proposed].any(axis=0), _RESIDUE_IN_A_CROWD, _RESIDUE)
    alike &= differences < limits
    return proposed[:, alike], differences[alike]


def residue(first: Tensor, second: Tensor) -> Tensor:
    """Return how thumbnails [N, 32, 32] differ once aligned, as a share of their local contrast.

    Aligned scans share their outlines, but not what lies between them, so a strong edge excuses a
    difference only in its own place. A shift and a zoom on each axis are found by the method of
    Lucas and Kanade, and each image is moved by half of them.
    """
    warp = torch.zeros(4)  # one for all pairs, so that they share the first round's weights
    hopeful, residues = torch.arange(len(first)), torch.empty(len(first))
    for number in range(1, _ROUNDS + 1):
        if number == _ROUNDS:
            hopeful = hopeful[residues < _HOPELESS]
            first, second, warp = first[hopeful], second[hopeful], warp[hopeful]
        residues[hopeful], step = _compared(_sampled(first, warp), _sampled(second, -warp))
        warp = (warp - 0.8 * step).clamp(-_MOST_WARP, _MOST_WARP)
    return residues


def _compared(one: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Return the residues of sampled images, and the warps [N, 4] that best explain them."""
    mean, across = (one + other) / 2, _CENTRES / (SIDE / 2)
    # As products with a matrix, the differences take a fraction of the time of `torch.gradient`.
    down, right = _SLOPES @ mean, mean @ _SLOPES.T
    terms = [down, right, down * across[:, None], right * across, mean, one - other]
    stacked = torch.stack(terms, dim=1).flatten(2)
    stacked -= stacked.mean(dim=2, keepdim=True)
    products = stacked[:, :5] @ stacked.mT
    fit = torch.linalg.solve(products[..., :5] + torch.eye(5), products[..., 5])
    left = stacked[:, 5] - stacked[:, 4] * fit[:, 4:].clamp(-_MOST_GAIN, _MOST_GAIN)
    contrast = (down.square() + right.square()).flatten(1)
    floor = contrast.mean(dim=1, keepdim=True).clamp(1e-4, _NOISE_FLOOR**2)
    return (left.square() / (contrast + floor)).mean(dim=1).sqrt(), fit[:, :4]


def _sampled(images: Tensor, warp: Tensor) -> Tensor:
    """Return the images blurred, warped and halved, without their border."""
    centres = _CENTRES + warp[..., :2, None] + warp[..., 2:, None] * _CENTRES / (SIDE / 2)
    offsets = (torch.arange(SIDE) - (SIDE - 1) / 2 - centres[..., None]) / _BLUR
    # Smaller weights would be denormal floats, which slow a CPU to a crawl.
    rows, columns = offsets.square_().clamp_(max=50).mul_(-0.5).softmax(dim=-1).unbind(dim=-3)
    return rows @ (images @ columns.mT)
