"""The k-nearest-neighbour classifier. Its search is exact, though most of it may run in bf16."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crl_lightning.data.processes.progress import shown_once
from crl_lightning.distributed import gather_objects
from crl_lightning.evaluation.features import Features
from crl_lightning.losses.precision import has_fast_bf16

KNN_NEIGHBORS, KNN_TEMPERATURE = 20, 0.07
_QUERIES, _FETCHED, _BLOCK = 512, 2**12, 2**14
_SHORTLIST = 2.5  # its length, as a multiple of k
_FEWEST_PAIRS = 2**24  # from which a shortlist in bf16 is faster overall
_ROUNDING = 2**-8  # the relative error of rounding one number to bf16
_GATHERED = 2**20


def knn_hits(train: Features, test: Features, device: torch.device | None = None) -> Tensor:
    """Return 1 for each test example that its nearest neighbours classify correctly, else 0.

    Each neighbour votes with the weight exp(cosine similarity / T).
    """
    classes, hits = int(train.labels.max()) + 1, []
    # Queries that other ranks hold are fetched a block at a time.
    blocks = torch.arange(len(test.rows)).split(_BLOCK if test.held is None else _FETCHED)
    for block in shown_once(blocks, len(blocks), "Finding the nearest neighbours"):
        queries = (test if len(blocks) == 1 else test.select(block)).whole()
        similarities, voted = _neighbors(train, queries, device or train.values.device)
        parts = ((similarities - 1) / KNN_TEMPERATURE).exp(), voted, queries.labels
        for weight, choice, labels in zip(*(each.split(_QUERIES) for each in parts), strict=True):
            votes = weight.new_zeros(len(labels), classes).scatter_add_(1, choice, weight)
            hits.append(votes.argmax(dim=1) == labels)
    return torch.cat(hits).double()


def _neighbors(train: Features, queries: Features, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each query's largest similarities and their labels. Each rank searches its share."""
    own, found = train.own, []
    if len(own.rows):
        similarities, places = nearest(own, queries, KNN_NEIGHBORS, device)
        found.append((similarities, own.labels.cpu()[places]))
    if train.held is None:
        return found[0]
    everything = (pair for of_rank in gather_objects(found) for pair in of_rank)
    similarities, labels = (torch.cat(part, dim=1) for part in zip(*everything, strict=True))
    similarities, order = similarities.topk(min(KNN_NEIGHBORS, len(train.rows)))
    return similarities, labels.gather(1, order)


def nearest(train: Features, test: Features, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return each test entry's k largest cosine similarities and their places in `train`."""
    k, pairs = min(k, len(train.rows)), len(train.rows) * len(test.rows)
    wanted = round(_SHORTLIST * k)
    if pairs < _FEWEST_PAIRS or wanted > len(train.rows) or not has_fast_bf16(device.type):
        return _search(train, test, k, device, torch.float32)[:2]
    rough, places, error = _search(train, test, wanted, device, torch.bfloat16)
    similarities, order = _similarities(train, test, places, device).topk(k)
    places = places.gather(1, order)
    # Where rounding could have kept a nearer entry off the shortlist, search again.
    if (unsure := similarities[:, -1] < rough[:, -1] + error).any():
        again = _search(train, test.select(unsure), k, device, torch.float32)
        similarities[unsure], places[unsure] = again[:2]
    return similarities, places


def _search(
    train: Features, test: Features, k: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Return what `nearest` does with products in `dtype`, and a limit on each rounding error.

    Features often share most of their length, so a centre is taken out before they are rounded.
    """
    some = train.values[:: 1 + len(train.rows) // _QUERIES]
    centre = F.normalize(some.to(device)).mean(dim=0)
    best = torch.full((len(test.rows), k), -torch.inf, device=device)
    places, (longest, largest_bias) = torch.zeros_like(best, dtype=torch.long), best.new_zeros(2)
    offsets, lengths = best.new_empty(2, len(best))
    # One buffer: a new one for each chunk fragments the heap, by a gigabyte on CIFAR-10.
    buffer = best.new_empty(min(_QUERIES, len(best)) * min(_BLOCK, len(train.rows)), dtype=dtype)
    for number, block in enumerate(train.chunks(_BLOCK, device)):
        bank = F.normalize(block.values).sub_(centre)
        longest = longest.maximum(bank.norm(dim=1).max())
        bias, bank = (bank @ centre).to(dtype), bank.to(dtype)
        largest_bias = largest_bias.maximum(bias.abs().max())
        for index, part in enumerate(test.chunks(_QUERIES, device)):
            own, queries = slice(index * _QUERIES, (index + 1) * _QUERIES), F.normalize(part.values)
            offsets[own], lengths[own] = queries @ centre, (queries - centre).norm(dim=1)
            room = buffer[: len(queries) * len(bank)].view(len(queries), -1)
            scores = torch.addmm(bias, (queries - centre).to(dtype), bank.T, out=room)
            found, where = scores.topk(min(k, len(bank)), sorted=False)
            best[own], order = torch.cat([best[own], found.float()], dim=1).topk(k)
            places[own] = torch.cat([places[own], where + number * _BLOCK], dim=1).gather(1, order)
    error = _ROUNDING * (2 * lengths * longest + largest_bias + best[:, -1].abs())
    return (best + offsets[:, None]).cpu(), places.cpu(), error.cpu()


def _similarities(train: Features, test: Features, places: Tensor, device: torch.device) -> Tensor:
    """Return each test entry's float32 similarities to the training entries at its `places`."""
    size, parts = max(1, _GATHERED // (places.shape[1] * train.values.shape[1])), []
    for part, own in zip(test.chunks(size, device), places.split(size), strict=True):
        rows = train.values.index_select(0, own.flatten().to(train.values.device)).to(device)
        rows = rows.unflatten(0, own.shape)
        products = (F.normalize(part.values)[:, None] @ rows.mT)[:, 0]
        parts.append(products / rows.norm(dim=2).clamp(min=1e-12))
    return torch.cat(parts).cpu()
