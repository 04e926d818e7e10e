"""Small text encoders, from ids [N, L], padded on the right with -1, to features [N, width].

An export gives users these classes' source, so they use nothing but torch.
"""

import torch


class Bag(torch.nn.Module):
    """The mean of the tokens' embeddings, times ten."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = torch.nn.EmbeddingBag(vocabulary, width, mode="sum")
        torch.nn.init.normal_(self.embedding.weight, std=0.1)  # so rare tokens add little noise

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        present = (ids >= 0).to(self.embedding.weight.dtype)
        sums = self.embedding(ids.clamp(min=0), per_sample_weights=present)
        # At a tenth of this size, a classifier's head would take ten times the steps.
        return 10 * (sums / present.sum(dim=1, keepdim=True).clamp(min=1))


class Recurrent(torch.nn.Module):
    """The mean of a GRU's states."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(vocabulary, width)
        self.gru = torch.nn.GRU(width, width, batch_first=True)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        present = (ids >= 0)[..., None]
        states = self.gru(self.embedding(ids.clamp(min=0)))[0].float()
        return (states * present).sum(dim=1) / present.sum(dim=1)
