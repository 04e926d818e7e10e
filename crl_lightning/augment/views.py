"""The standard views: SimCLR's augmentations as batched operations on the training device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crl_lightning.augment import color, geometry
from crl_lightning.augment.config import ViewsConfig
from crl_lightning.augment.randomness import derive_keys, normal, uniform

_BLUR_SIGMA = (0.1, 2.0)
_BLUR_REACH = 8  # pixels; the widest kernel has 2e-5 of its weight beyond
_NO_BLUR_SIGMA = 1e-3
_NEUTRAL = (1.0, 1.0)
_CPU_PIXELS = 2**19  # so many at a time stay in the processor's cache between operations


def method_keys(keys: Tensor) -> Tensor:
    """Return, for each view's key [N], a key whose draws are independent of the view's."""
    return derive_keys(keys, 3)[:, 2]


class ViewParameters(NamedTuple):
    """What was drawn for each of N views. `crop` is what `geometry.random_boxes` takes."""

    crop: Tensor
    flip: Tensor
    quarters: Tensor
    degrees: Tensor
    shift: Tensor
    zoom: Tensor
    factors: Tensor
    hue: Tensor
    order: Tensor
    plan: Tensor
    grey: Tensor
    sigma: Tensor
    gamma: Tensor
    noise_keys: Tensor


def _between(draws: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * draws


class StandardViews:
    """Crop and flip, turn, warp, colour jitter, grey, blur, gamma and noise, in that order.

    Each view is decided by its key. Views are float32 [3, S, S] in [0, 1].
    """

    def __init__(self, config: ViewsConfig, image_size: int) -> None:
        self.config: Any = config.for_size(image_size)
        self.image_size = image_size
        self._compiled: Callable[[Tensor, Tensor | None, ViewParameters], Tensor] | None = None

    def compile(self) -> None:
        """Fuse the pixel work with `torch.compile`."""
        fused_multiply_add: dict[str, Any] = {"cpp.enable_floating_point_contract_flag": "fast"}
        self._compiled = torch.compile(self._render, dynamic=False, options=fused_multiply_add)

    def __call__(self, images: Tensor, keys: Tensor) -> Tensor:
        """Return V * N views of uint8 `images` [N, H, W, 3], from `keys` [V, N]."""
        drawn = self.draw(keys.flatten())
        sizes = torch.stack([torch.full_like(drawn.zoom, side) for side in images.shape[1:3]], 1)
        return self._views(images, self._boxes(drawn.crop, sizes), drawn)

    def of_crops(self, crops: Tensor, keys: Tensor) -> Tensor:
        """Finish the views of uint8 `crops` [V * N, S, S, 3], already cut and resized."""
        at_once = len(crops)
        if crops.is_cpu and not self._compiled:
            at_once = max(1, _CPU_PIXELS // self.image_size**2)
        draws = zip(*(values.split(at_once) for values in self.draw(keys.flatten())), strict=True)
        parts = zip(crops.split(at_once), draws, strict=True)
        views = [self._views(images, None, ViewParameters(*drawn)) for images, drawn in parts]
        return views[0] if len(views) == 1 else torch.cat(views)

    def boxes(self, keys: Tensor, sizes: Tensor) -> Tensor:
        """Return the crops [V, N, 4] that `keys` [V, N] choose in images of `sizes` [N, 2]."""
        draws = uniform(derive_keys(keys.flatten(), 1)[:, 0], geometry.CROP_DRAWS)
        return self._boxes(draws, sizes.repeat(len(keys), 1).float()).unflatten(0, keys.shape)

    def draw(self, keys: Tensor) -> ViewParameters:
        """Draw the parameters of one view for each of `keys` [N]."""
        config, strength = self.config, self.config.jitter_strength
        own_keys, noise_keys = derive_keys(keys, 2).unbind(dim=1)
        widths = [geometry.CROP_DRAWS, 2, 3, 4, 10]
        crop, shift, factors, order, scalars = uniform(own_keys, sum(widths)).split(widths, dim=1)
        flip, degrees, zoom, jitter, hue, grey, blur, sigma, gamma, turns = scalars.unbind(dim=1)
        jittered = jitter < config.jitter
        factors = _between(factors, max(0, 1 - 0.8 * strength), 1 + 0.8 * strength)
        factors, order = factors.where(jittered[:, None], 1.0), order.argsort(dim=1, stable=True)
        return ViewParameters(
            crop=crop,
            flip=flip < config.flip,
            quarters=(4 * turns).long() * config.quarter_turns,
            degrees=_between(degrees, -config.rotation, config.rotation),
            shift=_between(shift, -config.shift, config.shift),
            zoom=_between(zoom, *config.zoom),
            factors=factors,
            hue=_between(hue, -0.2 * strength, 0.2 * strength) * jittered,
            order=order,
            plan=color.plan_jitter(factors, order),
            grey=grey < config.grayscale,
            sigma=_between(sigma, *_BLUR_SIGMA).where(blur < config.blur, _NO_BLUR_SIGMA),
            gamma=config.gamma[0] * (config.gamma[1] / config.gamma[0]) ** gamma,
            noise_keys=noise_keys,
        )

    def _boxes(self, draws: Tensor, sizes: Tensor) -> Tensor:
        return geometry.random_boxes(draws, sizes, self.config.crop_scale, self.config.crop_ratio)

    def _views(self, images: Tensor, boxes: Tensor | None, drawn: ViewParameters) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            views = (self._compiled or self._render)(images, boxes, drawn)
        if self.config.noise:
            noise = normal(drawn.noise_keys, self.image_size**2).view_as(views[:, :1])
            views = views.add_(noise, alpha=self.config.noise).clamp_(0, 1)
        return views

    def _render(self, images: Tensor, boxes: Tensor | None, drawn: ViewParameters) -> Tensor:
        """Apply drawn parameters. Stages that the config switches off cost nothing."""
        config = self.config
        if boxes is None:
            views = images.permute(0, 3, 1, 2).contiguous() / 255
            views = views.lerp_(views.flip(3), drawn.flip[:, None, None, None].float())
        else:
            views = geometry.resized_crop(images, boxes, drawn.flip, self.image_size)
        if config.quarter_turns:
            views = geometry.turn(views, drawn.quarters)
        if config.rotation or config.shift or tuple(config.zoom) != _NEUTRAL:
            views = geometry.affine(views, drawn.degrees, drawn.shift, drawn.zoom)
        planes: color.Planes = views.unbind(dim=1)
        if config.jitter:
            planes = color.jitter(planes, drawn.plan, drawn.hue)
        if config.grayscale:
            planes = color.grayscale(planes, drawn.grey)
        views = torch.stack(list(planes), dim=1)
        if config.blur:  # SimCLR's kernel is a tenth of the side
            radius = min(max(1, self.image_size // 20), _BLUR_REACH)
            views = geometry.gaussian_blur(views, drawn.sigma, radius)
        if tuple(config.gamma) != _NEUTRAL:
            views = views ** drawn.gamma[:, None, None, None]
        return views
