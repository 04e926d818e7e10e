"""Small text encoders: ids [N, L], filled on the right with -1, to features [N, width].

An export gives users these classes' source, so they use nothing but torch.
"""

import torch


class Bag(torch.nn.Module):
    """The mean of the tokens' embeddings, times ten."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embedding = torch.nn.EmbeddingBag(vocabulary, width)
        torch.nn.init.normal_(self.embedding.weight, std=0.1)  # or rare tokens stay loud noise

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        counts = (ids >= 0).sum(dim=1)
        # At a tenth of this size, a classifier's head would take ten times the steps.
        return 10 * self.embedding(ids[ids >= 0], counts.cumsum(dim=0) - counts)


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
