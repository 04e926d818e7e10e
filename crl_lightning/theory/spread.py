"""How widely classes spread, which limits the gaps between the binary bounds."""

import math

import torch

from crl_lightning.losses import LossName
from crl_lightning.theory.pools import ClassPools


def class_spread(pools: ClassPools, loss: LossName) -> dict[str, float]:
    """Return V, q and the intraclass deviation s, and the limits that they put on the two gaps.

    With Sigma_c the covariance of class c and nu = rho^2 / tau:
    V = E g'(Sigma_own + Sigma_rival)g, q = sum nu E g'Sigma_own g, and
    s = sum nu sqrt(largest eigenvalue of Sigma_c) E|g|. In `loo` mode Sigma_own leaves the anchor
    out, and s divides by n - 1, which covers every such Sigma_own.
    """
    width = pools.g.shape[1]
    mixture = pools.g.new_zeros(width, width)
    moments = []
    for g, mean, rho in zip(
        pools.g.split(pools.counts.tolist()), pools.means, pools.rho.tolist(), strict=True
    ):
        count, offsets = len(g), g - mean
        kept = count - pools.left_out
        mixture.addmm_(offsets.T, offsets, alpha=rho / count)
        if count < width:
            gram, whole = offsets @ offsets.T, (g @ offsets.T).square().sum()
        else:
            gram = offsets.T @ offsets
            whole = ((g @ gram) * g).sum()
        own = whole - pools.left_out * count / kept * torch.linalg.vecdot(g, offsets).square().sum()
        deviation = (torch.linalg.eigvalsh(gram)[-1].clamp(min=0) / kept).sqrt()
        moments.append(
            torch.stack([whole / count**2, own / (count * kept), deviation * g.norm(dim=1).mean()])
        )
    whole, own, deviation = torch.stack(moments).clamp(min=0).T
    against_all = sum(
        float(((pools.g[rows] @ mixture) * pools.g[rows]).sum(dim=1) @ pools.anchor_weights[rows])
        for rows in pools.chunks()
    )
    rho, nu = pools.rho, pools.rho.square() / pools.tau
    v = max(0.0, against_all + float(rho @ ((1 - rho) * own - rho * whole))) / (1 - pools.tau)
    q, s = float(nu @ own), float(nu @ deviation)
    return {
        "V": v,
        "q": q,
        "s": s,
        "jensen_gap_limit": math.sqrt(v) / 2 if loss == "hinge" else v / 8,
        "collision_gap_limit": min(s / math.sqrt(2), q / 4),
    }
