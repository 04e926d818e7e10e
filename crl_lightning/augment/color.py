"""Batched colour changes, with parameters for each image.

Images are three separate planes [N, H, W] in [0, 1]. Every operation is then pointwise over one
shape, which a compiler fuses into a few loops.
"""

from collections.abc import Sequence

from torch import Tensor

Planes = Sequence[Tensor]
BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
_BLENDS = 3


def _luma(planes: Planes) -> Tensor:
    red, green, blue = planes
    return (red * 0.2989).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _blend(planes: Planes, weights: Tensor) -> Planes:
    """Mix each image, its grey version and its mean grey by `weights` [N, 3]."""
    own, of_grey, of_mean = weights[:, :, None, None].unbind(dim=1)
    grey = _luma(planes)
    mean = grey.mean(dim=(1, 2), keepdim=True)
    shared = grey.mul_(of_grey).add_(mean * of_mean)
    return [shared.addcmul(plane, own).clamp_(0, 1) for plane in planes]


def shift_hue(planes: Planes, shift: Tensor) -> Planes:
    """Turn the HSV hue by `shift` [N] revolutions, without converting to HSV and back."""
    red, green, blue = planes
    high = red.maximum(green).maximum(blue)
    low = red.minimum(green).minimum(blue)
    chroma = high - low
    # The way round the colour hexagon from pure red; its sign says which way.
    path = (high - red).add_(green - low).add_(blue - low).copysign_(green - blue)
    hue = path.div_((chroma * 6).clamp_(min=1e-12)).add_(shift[:, None, None])
    turns = (hue - primary / 3 for primary in range(3))
    distances = (turn.sub_(turn.round()).abs_() for turn in turns)
    return [high.addcmul(away.mul_(-6).add_(1).clamp_(-1, 0), chroma) for away in distances]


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


def jitter(planes: Planes, plan: Tensor, hue: Tensor) -> Planes:
    """Colour jitter by a `plan_jitter` plan and hue shifts [N]."""
    for slot in range(2 * _BLENDS):
        if slot == _BLENDS:
            planes = shift_hue(planes, hue)
        planes = _blend(planes, plan[:, slot])
    return planes


def grayscale(planes: Planes, chosen: Tensor) -> Planes:
    """Replace the `chosen` [N] images by their luma."""
    share = chosen[:, None, None].float()
    grey = _luma(planes).mul_(share)
    return [grey.addcmul(plane, 1 - share) for plane in planes]
