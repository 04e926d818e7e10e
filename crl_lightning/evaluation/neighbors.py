"""Scores that need no fitting: nearest neighbours, and class means of a few examples."""

import torch
import torch.nn.functional as F

from crl_lightning.evaluation.features import Features

KNN_NEIGHBORS, KNN_TEMPERATURE = 20, 0.07
_CHUNK_ELEMENTS = 2**24


def knn_accuracy(train: Features, test: Features, k: int = KNN_NEIGHBORS) -> float:
    """Top-1 of a vote among the k most cosine-similar, each weighted by exp(similarity / T)."""
    bank = F.normalize(train.values)
    classes = int(train.labels.max()) + 1
    chunk = max(1, _CHUNK_ELEMENTS // len(bank))
    # One buffer: a new one for each chunk fragments the heap, by a gigabyte on CIFAR-10.
    buffer = bank.new_empty(min(chunk, len(test.labels)), len(bank))
    correct = 0
    for queries, labels in zip(test.values.split(chunk), test.labels.split(chunk), strict=True):
        similarities = torch.mm(F.normalize(queries), bank.T, out=buffer[: len(queries)])
        similarity, nearest = similarities.topk(min(k, len(bank)))
        votes = similarity.new_zeros(len(queries), classes)
        votes.scatter_add_(1, train.labels[nearest], ((similarity - 1) / KNN_TEMPERATURE).exp())
        correct += int((votes.argmax(dim=1) == labels).sum())
    return correct / len(test.labels)


def few_shot_accuracy(
    train: Features, test: Features, shots: int, draws: int, seed: int = 0
) -> float:
    """Top-1 of the nearest mean of `shots` examples a class, averaged over `draws` of them.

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
    correct = 0
    for _ in range(draws):
        shuffled = torch.randperm(len(index), generator=generator)
        chosen = shuffled[index[shuffled].argsort(stable=True)][place_in_class < shots]
        support = F.normalize(train.values[chosen.to(device)] - centre)
        means = support.new_zeros(len(classes), support.shape[1])
        means = F.normalize(means.index_add_(0, index[chosen].to(device), support))
        chunks = queries.split(max(1, _CHUNK_ELEMENTS // len(classes)))
        nearest = torch.cat([(chunk @ means.T).argmax(dim=1) for chunk in chunks])
        correct += int((classes.to(device)[nearest] == test.labels).sum())
    return correct / (draws * len(queries))


def neighbor_scores(train: Features, test: Features, draws: int, seed: int = 0) -> dict[str, float]:
    """kNN, 1-shot and 5-shot accuracy under their metric names."""
    few_shot = {f"fewshot/{n}": few_shot_accuracy(train, test, n, draws, seed) for n in (1, 5)}
    return {"knn/top1": knn_accuracy(train, test), **few_shot}
