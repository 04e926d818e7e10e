"""What the bounds suggest, in plain words."""

import math
from collections.abc import Mapping
from typing import Any

_RAREST_PRESENT = 0.95


def advise(scores: Mapping[str, Any]) -> list[str]:
    """Return sentences of advice from the `bound/...` scores, if there are any."""
    bound = {name.removeprefix("bound/"): value for name, value in scores.items()}
    if "k" not in bound:
        return []
    advice = _on_negatives(bound) if bound.get("contrastive", True) else []
    if bound["lemma_bound_vacuous"] and not bound["best/lemma_bound_vacuous"]:
        advice.append(
            f"The binary bound is vacuous at temperature {bound['temperature']:g} because classes "
            f"are spread out (Jensen gap {bound['jensen_gap']:.2f}), not because training "
            f"failed; see it at temperature {bound['best/temperature']:g}, or see the block bounds."
        )
    if bound.get("lemma_bound_aug_vacuous") and bound["Delta"] > bound["ell0"]:
        advice.append(
            f"A view's score for its positive is {bound['Delta']:.1f} above that for its class "
            "mean, so a low training loss says little about classes; trust the accuracies."
        )
    return advice


def _on_negatives(bound: Mapping[str, Any]) -> list[str]:
    k, tau = int(bound["k"]), bound["tau"]
    advice = [
        f"At these class frequencies, {tau:.1%} of negatives are of the anchor's own class, or "
        f"{k * tau:,.1f} of its {k:,}; more negatives would leave that share as it is."
    ]
    if "Col" in bound and k > 1:
        advice.append(
            f"These collisions keep the loss on same-class pairs above {bound['Col']:.2f} for any "
            f"encoder, and it is {bound['L_un_k']:.2f} now, so compare losses at one batch size."
        )
    if bound.get("a", 1) < _RAREST_PRESENT and k > 1:
        wanted = math.ceil(k * math.log1p(-_RAREST_PRESENT) / math.log1p(-bound["a"]))
        advice.append(
            f"The rarest class is missing from the negatives {1 - bound['a']:.0%} of the time, "
            f"which loosens the bound over all classes; {wanted:,} negatives would bring that to "
            f"{1 - _RAREST_PRESENT:.0%}."
        )
    return advice
