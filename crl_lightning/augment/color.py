"""Batched colour changes of [N, 3, H, W] images in [0, 1], with parameters for each image."""

import torch
from torch import Tensor

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
_BLENDS = 3


def _luma(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, dim=1)
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _blend(images: Tensor, weights: Tensor) -> Tensor:
    """Mix each image, its grey version and its mean grey by `weights` [N, 3]."""
    own, of_grey, of_mean = weights[:, :, None, None, None].unbind(dim=1)
    grey = _luma(images)
    mean = grey.mean(dim=(2, 3), keepdim=True)
    return (images * own).add_(grey.mul_(of_grey).add_(mean * of_mean)).clamp_(0, 1)


def shift_hue(images: Tensor, shift: Tensor) -> Tensor:
    """Turn the HSV hue by `shift` [N] revolutions, without converting to HSV and back."""
    red, green, blue = images.split(1, dim=1)
    high = red.maximum(green).maximum(blue)
    low = red.minimum(green).minimum(blue)
    chroma = high - low
    # The way round the colour hexagon from pure red; its sign says which way.
    path = (high - red).add_(green - low).add_(blue - low).copysign_(green - blue)
    hue = path.div_((chroma * 6).clamp_(min=1e-12)).add_(shift[:, None, None, None])
    from_primary = hue - torch.arange(3, device=images.device)[:, None, None] / 3
    distance = from_primary.sub_(from_primary.round()).abs_()
    return distance.mul_(-6).add_(1).clamp_(-1, 0).mul_(chroma).add_(high)


def plan_jitter(factors: Tensor, order: Tensor) -> Tensor:
    """Turn each image's own order of operations into one sequence that serves the whole batch.

    Brightness, contrast and saturation are all blends, so any order is at most three blends, the
    hue shift, and at most three more; unused places hold the identity. `factors` [N, 3] and the
    permutations `order` [N, 4] are indexed by the constants above. Returns weights [N, 6, 3].
    """
    place = order.argsort(dim=1)
    after_hue = place[:, :_BLENDS] > place[:, HUE, None]
    slots = place[:, :_BLENDS] + after_hue * (_BLENDS - 1 - place[:, HUE, None])
    weights = factors.new_zeros(len(factors), _BLENDS, 3)
    weights[:, :, 0] = factors
    weights[:, SATURATION, 1] = 1 - factors[:, SATURATION]
    weights[:, CONTRAST, 2] = 1 - factors[:, CONTRAST]
    plan = factors.new_zeros(len(factors), 2 * _BLENDS, 3)
    plan[:, :, 0] = 1
    return plan.scatter_(1, slots[:, :, None].expand_as(weights), weights)


def jitter(images: Tensor, plan: Tensor, hue: Tensor) -> Tensor:
    """Colour jitter by a `plan_jitter` plan and hue shifts [N]."""
    for slot in range(2 * _BLENDS):
        if slot == _BLENDS:
            images = shift_hue(images, hue)
        images = _blend(images, plan[:, slot])
    return images


def grayscale(images: Tensor, chosen: Tensor) -> Tensor:
    """Replace the `chosen` [N] images by their luma."""
    share = chosen[:, None, None, None].float()
    return (images * (1 - share)).add_(_luma(images).mul_(share))
