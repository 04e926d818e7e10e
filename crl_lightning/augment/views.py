"""The standard views: SimCLR's augmentations as batched operations on the training device."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from crl_lightning.augment import color, geometry
from crl_lightning.augment.config import ViewsConfig
from crl_lightning.augment.randomness import derive_keys, normal, uniform

_BLUR_SIGMA = (0.1, 2.0)
_NO_BLUR_SIGMA = 1e-3
_NEUTRAL = (1.0, 1.0)


class ViewParameters(NamedTuple):
    """What was drawn for each of N views. Boxes are in the original image's pixels."""

    boxes: Tensor
    flip: Tensor
    degrees: Tensor
    shift: Tensor
    zoom: Tensor
    factors: Tensor
    hue: Tensor
    order: Tensor
    grey: Tensor
    sigma: Tensor
    gamma: Tensor


def _between(draws: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * draws


class StandardViews:
    """Crop and flip, warp, colour jitter, grey, blur, gamma and noise, in that order."""

    def __init__(self, config: ViewsConfig, image_size: int) -> None:
        self.config = config.for_size(image_size)
        self.image_size = image_size
        self._render: Callable[[Tensor, Tensor, Tensor, ViewParameters], Tensor] = self.render

    def compile(self) -> None:
        """Fuse the pixel work with `torch.compile`."""
        fused_multiply_add: dict[str, Any] = {"cpp.enable_floating_point_contract_flag": "fast"}
        self._render = torch.compile(self.render, dynamic=False, options=fused_multiply_add)

    def __call__(self, images: Tensor, sizes: Tensor, keys: Tensor) -> Tensor:
        """Make V views of each image: uint8 [N, H, W, 3] -> float32 [V * N, 3, S, S] in [0, 1].

        `keys` [V, N] seed the views. `sizes` [N, 2] are the images' original heights and widths,
        which keep the crops' shapes right when the images were squeezed to a common size.
        """
        sizes = sizes.repeat(len(keys), 1).float()
        parameter_keys, noise_keys = derive_keys(keys.flatten(), 2).unbind(dim=1)
        drawn = self.draw(parameter_keys, sizes)
        plan = color.plan_jitter(drawn.factors, drawn.order)
        with torch.autocast(images.device.type, enabled=False):
            views = self._render(images, sizes, plan, drawn)
        if self.config.noise:
            noise = normal(noise_keys, self.image_size**2).view_as(views[:, :1])
            views = views.add_(noise, alpha=self.config.noise).clamp_(0, 1)
        return views

    def draw(self, keys: Tensor, sizes: Tensor) -> ViewParameters:
        """Draw the parameters of one view for each of `keys` [N]."""
        config = self.config
        widths = [geometry.CROP_DRAWS, 2, 3, 4, 9]
        crop, shift, factors, order, scalars = uniform(keys, sum(widths)).split(widths, dim=1)
        flip, degrees, zoom, jitter, hue, grey, blur, sigma, gamma = scalars.unbind(dim=1)
        scale = cast(tuple[float, float], config.crop_scale)
        strength = cast(float, config.jitter_strength)
        jittered = jitter < config.jitter
        factors = _between(factors, max(0, 1 - 0.8 * strength), 1 + 0.8 * strength)
        return ViewParameters(
            boxes=geometry.random_boxes(crop, sizes, scale, config.crop_ratio),
            flip=flip < config.flip,
            degrees=_between(degrees, -config.rotation, config.rotation),
            shift=_between(shift, -config.shift, config.shift),
            zoom=_between(zoom, *config.zoom),
            factors=factors.where(jittered[:, None], 1.0),
            hue=_between(hue, -0.2 * strength, 0.2 * strength) * jittered,
            order=order.argsort(dim=1, stable=True),
            grey=grey < config.grayscale,
            sigma=_between(sigma, *_BLUR_SIGMA).where(
                blur < cast(float, config.blur), _NO_BLUR_SIGMA
            ),
            gamma=config.gamma[0] * (config.gamma[1] / config.gamma[0]) ** gamma,
        )

    def render(self, images: Tensor, sizes: Tensor, plan: Tensor, drawn: ViewParameters) -> Tensor:
        """Apply drawn parameters. Stages that the config switches off cost nothing."""
        config = self.config
        stretch = torch.stack([images.shape[1] / sizes[:, 0], images.shape[2] / sizes[:, 1]], dim=1)
        boxes = drawn.boxes * stretch.repeat(1, 2)
        views = geometry.resized_crop(images, boxes, drawn.flip, self.image_size)
        if config.rotation or config.shift or tuple(config.zoom) != _NEUTRAL:
            views = geometry.affine(views, drawn.degrees, drawn.shift, drawn.zoom)
        planes: color.Planes = views.unbind(dim=1)
        if config.jitter:
            planes = color.jitter(planes, plan, drawn.hue)
        if config.grayscale:
            planes = color.grayscale(planes, drawn.grey)
        views = torch.stack(list(planes), dim=1)
        if config.blur:  # SimCLR's kernel is a tenth of the side
            views = geometry.gaussian_blur(views, drawn.sigma, max(1, self.image_size // 20))
        if tuple(config.gamma) != _NEUTRAL:
            views = views ** drawn.gamma[:, None, None, None]
        return views
