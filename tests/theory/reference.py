"""The theory's definitions as plain loops over every tuple, for small samples."""

import itertools
import math
from statistics import fmean

import numpy as np
import torch
from scipy.optimize import brentq


def sample(sizes, seed, width=3, noise=1.0):
    torch.manual_seed(seed)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    labels = labels[torch.randperm(len(labels))]
    centres = torch.randn(len(sizes), width, dtype=torch.float64)
    offsets = noise * torch.randn(len(labels), width, dtype=torch.float64)
    return centres[labels] + offsets, 10 * labels - 3


def constants(rho, k, views=1):
    """`Col`, `a` and `D`, by summing over every number of negatives that share a class."""

    def expected(share, term):
        chances = (math.comb(k, n) * share**n * (1 - share) ** (k - n) for n in range(k + 1))
        return sum(chance * term(views * n) for n, chance in enumerate(chances))

    rarest = min(rho)
    a = expected(rarest, bool)
    penalties = [
        expected(p, math.log1p)
        - (1 - a) * expected(min(1, p / (1 - rarest)), math.log1p)
        - expected(rarest, lambda n: math.log(n or 1))
        - a * math.log(p / rarest)
        for p in rho
    ]
    return {"Col": sum(p * expected(p, math.log1p) for p in rho), "a": a, "D": max(0, *penalties)}


def cross_entropy_bound(loss, rho, k):
    """The bound that ignores 1 - exp(-CE) < 1, refined twenty times by putting it in for CE."""
    col, a, d = constants(list(rho), k).values()
    bound = (loss - col + d) / a
    for _ in range(20):
        bound = (loss - col + d * (1 - math.exp(-max(bound, 0)))) / a
    return bound


def crossing(function, start):
    """Where a rising function passes zero, between `start` and 1."""
    return brentq(function, start + 1e-13, 1 - 1e-13, xtol=1e-13)


class BruteForce:
    def __init__(self, embeddings, labels, temperature, loss, mode, rho=None):
        self.g, self.labels = embeddings.numpy() / temperature**0.5, labels.tolist()
        self.loss, self.mode, self.temperature = loss, mode, temperature
        classes = sorted(set(self.labels))
        weights = rho or [self.labels.count(c) for c in classes]
        self.rho = {c: w / sum(weights) for c, w in zip(classes, weights, strict=True)}
        self.tau = sum(p * p for p in self.rho.values())

    def ell(self, *margins):
        if self.loss == "hinge":
            return max(0, 1 - min(margins))
        return math.log(1 + sum(math.exp(-v) for v in margins))

    def pool(self, anchor, label):
        return [
            j
            for j, c in enumerate(self.labels)
            if c == label and (self.mode != "loo" or j != anchor)
        ]

    def mean_score(self, anchor, label, views=None):
        rows = self.pool(anchor, label)
        return fmean(self.g[anchor] @ view[j] for view in views or [self.g] for j in rows)

    def over_anchors(self, term):
        return sum(
            self.rho[y] / self.labels.count(y) * term(i, y) for i, y in enumerate(self.labels)
        )

    def over_rivals(self, term):
        total = self.over_anchors(
            lambda i, y: sum(p * term(i, y, c) for c, p in self.rho.items() if c != y)
        )
        return total / (1 - self.tau)

    def over_negatives(self, anchor, k, term):
        chances = {
            j: p / len(self.pool(anchor, c))
            for c, p in self.rho.items()
            for j in self.pool(anchor, c)
        }
        return sum(
            math.prod(chances[j] for j in rows) * term(rows)
            for rows in itertools.product(chances, repeat=k)
        )

    def block_loss(self, i, y, c, size):
        positives, negatives = (
            [
                fmean(block)
                for block in itertools.product(self.g[self.pool(i, label)] @ self.g[i], repeat=size)
            ]
            for label in (y, c)
        )
        return fmean(self.ell(p - n) for p in positives for n in negatives)

    def margin(self, i, y, c):
        return self.mean_score(i, y) - self.mean_score(i, c)

    def cross_entropy(self, views=None):
        def term(i, y):
            logits = {c: self.mean_score(i, c, views) + math.log(p) for c, p in self.rho.items()}
            return math.log(sum(map(math.exp, logits.values()))) - logits[y]

        return self.over_anchors(term)

    def task(self, ways):
        total = loss = accuracy = 0
        for classes in itertools.combinations(self.rho, ways):
            weight = math.prod(self.rho[c] for c in classes)
            total += weight
            for i, y in enumerate(self.labels):
                if y in classes:
                    margins = [self.margin(i, y, c) for c in classes if c != y]
                    loss += weight / ways / self.labels.count(y) * self.ell(*margins)
                    accuracy += weight / ways / self.labels.count(y) * (min(margins) > 0)
        return loss / total, accuracy / total

    def latent(self, k):
        def variance(i, c):
            return np.var(self.g[self.pool(i, c)] @ self.g[i])

        def l_un(i, y):
            scores = self.g @ self.g[i]
            return self.over_negatives(
                i,
                k,
                lambda rows: fmean(
                    self.ell(*(scores[p] - scores[list(rows)])) for p in self.pool(i, y)
                ),
            )

        def j_k(i, y):
            margins = {c: self.margin(i, y, c) for c in self.rho}
            return self.over_negatives(
                i, k, lambda rows: self.ell(*(margins[self.labels[j]] for j in rows))
            )

        def lemma(size):
            loss = self.over_anchors(
                lambda i, y: sum(p * self.block_loss(i, y, c, size) for c, p in self.rho.items())
            )
            return (loss - self.tau * self.ell(0)) / (1 - self.tau)

        values = {
            "L_mu": self.over_rivals(lambda *at: self.ell(self.margin(*at))),
            "err_binary": self.over_rivals(lambda *at: self.margin(*at) <= 0),
            "L_neq": self.over_rivals(lambda *at: self.block_loss(*at, 1)),
            "L_neq_block2": self.over_rivals(lambda *at: self.block_loss(*at, 2)),
            "L_eq": self.over_anchors(lambda i, y: self.rho[y] * self.block_loss(i, y, y, 1))
            / self.tau,
            "lemma_bound": lemma(1),
            "lemma_bound_block2": lemma(2),
            "V": self.over_rivals(lambda i, y, c: variance(i, y) + variance(i, c)),
            "q": self.over_anchors(lambda i, y: self.rho[y] * variance(i, y)) / self.tau,
            "CE": self.cross_entropy(),
            "L_un_k": self.over_anchors(l_un),
            "J_k": self.over_anchors(j_k),
        }
        if k < len(self.rho):
            values["L_mu_kplus1_way"], values["avg_kplus1"] = self.task(k + 1)
        return values

    def over_all_classes(self, k):
        def deviation(c):
            rows = self.g[self.pool(None, c)]
            covariance = np.atleast_2d(np.cov(rows.T, bias=self.mode != "loo"))
            widest = max(0, *np.linalg.eigvalsh(covariance))
            return math.sqrt(widest) * fmean(map(np.linalg.norm, rows))

        def wrong(i, y):
            logits = {c: self.mean_score(i, c) + math.log(p) for c, p in self.rho.items()}
            return any(logits[c] >= logits[y] - 1e-12 for c in logits if c != y)

        values = {
            "tau": self.tau,
            "ell0": self.ell(0),
            "tau_k": sum(p * (1 - (1 - p) ** k) for p in self.rho.values()),
            "L_un_1": self.latent(1)["L_un_k"],
            "s": sum(p * p / self.tau * deviation(c) for c, p in self.rho.items()),
            "err_top1": self.over_anchors(wrong),
        }
        if self.loss == "logistic":
            values |= constants(list(self.rho.values()), k)
            values["CE_bound"] = cross_entropy_bound(self.latent(k)["L_un_k"], self.rho.values(), k)
        return values

    def views(self, positives, k, both_views):
        second = positives.numpy() / self.temperature**0.5
        views = [self.g, second] if both_views else [self.g]

        def l_aug(i, y):
            return self.over_negatives(
                i,
                k,
                lambda rows: self.ell(
                    *(self.g[i] @ (second[i] - v[j]) for v in views for j in rows)
                ),
            )

        return {
            "L_aug_k": self.over_anchors(l_aug),
            "CE_aug": self.cross_entropy(views),
            "Delta": self.over_anchors(
                lambda i, y: max(0, self.g[i] @ second[i] - self.mean_score(i, y, views))
            ),
        }
