"""Batched crops, warps and blurs, with parameters for each image."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from crl_lightning._compat import resize_antialiased

CROP_ATTEMPTS = 10
CROP_DRAWS = 2 * CROP_ATTEMPTS + 2
_NEGLIGIBLE = 1e-9


def random_boxes(
    draws: Tensor, sizes: Tensor, scale: tuple[float, float], ratio: tuple[float, float]
) -> Tensor:
    """Draw crop boxes with the distribution of torchvision's `RandomResizedCrop`.

    Takes uniform `draws` [N, CROP_DRAWS] and `sizes` [N, 2] (height, width). Returns [N, 4]:
    top, left, height and width, in pixels.
    """
    area_draws, ratio_draws, corner_draws = draws.split([CROP_ATTEMPTS, CROP_ATTEMPTS, 2], dim=1)
    height, width = sizes[:, :1], sizes[:, 1:]
    area = height * width * (scale[0] + (scale[1] - scale[0]) * area_draws)
    aspect = ratio[0] * torch.exp(math.log(ratio[1] / ratio[0]) * ratio_draws)
    attempts = torch.stack([area / aspect, area * aspect], dim=2).sqrt().round()
    fits = ((attempts > 0) & (attempts <= sizes[:, None])).all(dim=2)
    found, first = fits.max(dim=1, keepdim=True)
    chosen = attempts.take_along_dim(first[:, :, None], dim=1)[:, 0]
    corner = (corner_draws * (sizes - chosen + 1)).floor().minimum(sizes - chosen)
    return torch.where(found, torch.cat([corner, chosen], dim=1), central_boxes(sizes, ratio))


def central_boxes(sizes: Tensor, ratio: tuple[float, float]) -> Tensor:
    """Return the largest central boxes [N, 4] whose aspect ratio is within `ratio`."""
    height, width = sizes.unbind(dim=1)
    limit = torch.stack([width / ratio[0], height * ratio[1]], dim=1).round().clamp(min=1)
    extent = sizes.minimum(limit)
    return torch.cat([((sizes - extent) / 2).floor(), extent], dim=1)


def _resample_rows(
    images: Tensor, start: Tensor, extent: Tensor, flip: Tensor, size: int, gain: float = 1.0
) -> Tensor:
    """Resize the `extent` rows at `start` to `size`, bilinearly and antialiased, times `gain`.

    `images` is [M, rows, ...] and the result [N, size, ...]: view n is taken from image n % M.
    """
    count, source = images.shape[:2]
    device = images.device
    start, extent = start[:, None], extent[:, None]
    outputs = torch.arange(size, device=device) + 0.5
    step = extent / size
    centres = start + torch.where(flip[:, None], size - outputs, outputs) * step
    reach = step.clamp(min=1)
    most_taps = math.ceil(2 * max(1, source / size))
    taps = (centres - reach + 0.5).floor() + torch.arange(most_taps, device=device)[:, None, None]
    inside = ((taps + 1).minimum(start + extent) - taps.maximum(start)).clamp_(min=0)
    weights = (reach - (taps + 0.5 - centres).abs_()).clamp_(min=0).mul_(inside)
    weights = weights * (gain / weights.sum(dim=0))
    owners = torch.arange(len(start), device=device)[:, None] % count
    rows = taps.clamp(0, source - 1).long() + owners * source
    # Each output row is a weighted sum of a few input rows, which is what an embedding bag is.
    result = F.embedding_bag(
        rows.flatten(1).T,
        images.contiguous().float().view(count * source, -1),
        per_sample_weights=weights.flatten(1).T,
        mode="sum",
    )
    return result.view(len(start), size, *images.shape[2:])


def resized_crop(images: Tensor, boxes: Tensor, flip: Tensor, size: int) -> Tensor:
    """Crop, resize and flip: uint8 [M, H, W, C] -> float32 [N, C, size, size] in [0, 1].

    `boxes` [N, 4] holds top, left, height and width. View n is taken from image n % M.
    """
    top, left, height, width = boxes.unbind(dim=1)
    narrowed = _resample_rows(images.permute(0, 2, 3, 1), left, width, flip, size, gain=1 / 255)
    upright = narrowed.permute(0, 3, 2, 1)
    return _resample_rows(upright, top, height, torch.zeros_like(flip), size).transpose(1, 2)


def resize_into(target: np.ndarray, pixels: np.ndarray) -> None:
    """Resize one uint8 [H, W, 3] image on the host, bilinearly and antialiased, into `target`."""
    source, out = (torch.from_dlpack(a[None].transpose(0, 3, 1, 2)) for a in (pixels, target))
    # `interpolate` has no `out`, and takes twice as long, because it changes the layout.
    resize_antialiased(source, out)


def turn(images: Tensor, quarters: Tensor) -> Tensor:
    """Rotate each of `images` [N, C, S, S] anticlockwise by its number of `quarters` [N]."""
    quarters = quarters[:, None, None, None]
    images = images.lerp(images.rot90(1, (2, 3)), (quarters % 2).float())  # quicker than `where`
    return images.lerp(images.flip(2, 3), (quarters // 2).float())


def affine(images: Tensor, degrees: Tensor, shift: Tensor, zoom: Tensor) -> Tensor:
    """Rotate clockwise and magnify about the centre, then translate; the outside is black.

    `images` is [N, C, S, S]; `shift` [N, 2] is (right, down) as a share of the side.
    """
    angle = torch.deg2rad(degrees)
    cos, sin = angle.cos() / zoom, angle.sin() / zoom
    inverse = torch.stack([cos, sin, -sin, cos], dim=1).view(-1, 2, 2)
    theta = torch.cat([inverse, inverse @ (-2 * shift[:, :, None])], dim=2)
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


def gaussian_blur(images: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Blur [N, C, S, S] by each image's own `sigma` [N], reflecting at the borders."""
    offsets = torch.arange(-radius, radius + 1, device=images.device)
    kernels = torch.softmax(-0.5 * (offsets / sigma[:, None]) ** 2, dim=1)
    kernels = kernels * (kernels > _NEGLIGIBLE)  # a CPU is very slow on the tiniest floats
    first, *others = kernels.T[:, :, None, None, None]
    side, images = images.shape[-1], F.pad(images, [radius] * 4, mode="reflect")
    # Sums of shifted images fuse when compiled. A convolution with so many groups is far slower.
    for axis in (2, 3):
        total = images.narrow(axis, 0, side) * first
        for shift, weights in enumerate(others, start=1):
            total.addcmul_(images.narrow(axis, shift, side), weights)
        images = total
    return images
