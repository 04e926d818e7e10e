"""Scores that need no fitting: nearest neighbours, and class means of a few examples."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crl_lightning.evaluation.features import Features

KNN_NEIGHBORS, KNN_TEMPERATURE = 20, 0.07
_CHUNK_ELEMENTS = 2**24


def knn_hits(train: Features, test: Features, k: int = KNN_NEIGHBORS) -> Tensor:
    """1 for each test image that the k most cosine-similar get right, and otherwise 0.

    Each votes with the weight exp(similarity / T).
    """
    bank = F.normalize(train.values)
    classes = int(train.labels.max()) + 1
    chunk = max(1, _CHUNK_ELEMENTS // len(bank))
    # One buffer: a new one for each chunk fragments the heap, by a gigabyte on CIFAR-10.
    buffer = bank.new_empty(min(chunk, len(test.labels)), len(bank))
    hits = []
    for queries, labels in zip(test.values.split(chunk), test.labels.split(chunk), strict=True):
        similarities = torch.mm(F.normalize(queries), bank.T, out=buffer[: len(queries)])
        similarity, nearest = similarities.topk(min(k, len(bank)))
        votes = similarity.new_zeros(len(queries), classes)
        votes.scatter_add_(1, train.labels[nearest], ((similarity - 1) / KNN_TEMPERATURE).exp())
        hits.append(votes.argmax(dim=1) == labels)
    return torch.cat(hits).cpu().double()


def few_shot_hits(train: Features, test: Features, shots: int, draws: int, seed: int = 0) -> Tensor:
    """How often the nearest mean of `shots` examples a class is right, for each test image.

    Features are centred on the training mean and normalised; nearness is cosine. A class with
    fewer examples gives all that it has.
    """
    centre = train.values.mean(dim=0)
    queries = F.normalize(test.values - centre)
    classes, index, counts = train.labels.cpu().unique(return_inverse=True, return_counts=True)
    place_in_class = torch.arange(len(index)) - (counts.cumsum(0) - counts).repeat_interleave(
        counts
    )
    generator = torch.Generator().manual_seed(seed)
    device = queries.device
    correct = torch.zeros_like(test.labels)
    for _ in range(draws):
        shuffled = torch.randperm(len(index), generator=generator)
        chosen = shuffled[index[shuffled].argsort(stable=True)][place_in_class < shots]
        support = F.normalize(train.values[chosen.to(device)] - centre)
        means = support.new_zeros(len(classes), support.shape[1])
        means = F.normalize(means.index_add_(0, index[chosen].to(device), support))
        chunks = queries.split(max(1, _CHUNK_ELEMENTS // len(classes)))
        nearest = torch.cat([(chunk @ means.T).argmax(dim=1) for chunk in chunks])
        correct += classes.to(device)[nearest] == test.labels
    return correct.cpu().double() / draws


def neighbor_hits(train: Features, test: Features, draws: int, seed: int = 0) -> dict[str, Tensor]:
    """Each test image's kNN, 1-shot and 5-shot result, under the metrics' names."""
    few_shot = {f"fewshot/{n}": few_shot_hits(train, test, n, draws, seed) for n in (1, 5)}
    return {"knn/top1": knn_hits(train, test), **few_shot}
