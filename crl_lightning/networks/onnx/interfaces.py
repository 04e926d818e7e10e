"""What a graph takes as its input, and the steps from there to the encoder's features."""

import copy
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from crl_lightning.errors import require
from crl_lightning.networks.encoder import Encoder, to_float, to_uint8
from crl_lightning.networks.text.encoder import TextEncoder
from crl_lightning.networks.text.spec import PAD

Feed = dict[str, np.ndarray]


class Interface(nn.Module):
    """The module that becomes a graph. This one takes normalised images.

    A "batch" is what the run's own encoder takes, and `feed` turns one into the graph's inputs.
    """

    axes: ClassVar[dict[str, dict[int, str]]] = {"images": {0: "batch"}}  # those of any size

    def __init__(self, encoder: Encoder, head: nn.Module | None) -> None:
        super().__init__()
        self.encoder, self.head = copy.deepcopy(encoder), head
        self.outputs = ["features", "logits"][: 1 + (head is not None)]
        self.eval().to(memory_format=torch.contiguous_format)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        features = self.features(*inputs)
        return (features,) if self.head is None else (features, self.head(features))

    def features(self, *inputs: Tensor) -> Tensor:
        """Return the features of the graph's inputs."""
        return self.encoder.backbone(*inputs)

    def feed(self, batch: Tensor) -> Feed:
        """Return the graph's inputs for a batch."""
        return {"images": self.encoder.normalized(batch).contiguous().numpy()}

    def samples(self) -> Tensor:
        """Return a batch of four on which to compare the graph with the encoder."""
        return self.encoder.samples(4)

    def example(self) -> tuple[Tensor, ...]:
        """Return the inputs to trace with. An axis of any size must not look special in them."""
        return tuple(map(torch.from_numpy, self.feed(self.samples()[:2]).values()))

    def preprocessing(self) -> dict[str, Any]:
        """Return how to make the graph's inputs, for an export's description."""
        return self.encoder.preprocessing()


class Pixels(Interface):
    """Takes uint8 images [N, H, W, 3] of any size, and crops and resizes as `central_square` does.

    ONNX's own Resize cannot crop between pixels while it antialiases, so matrices resample.
    """

    axes: ClassVar = {"images": {0: "batch", 1: "height", 2: "width"}}

    def features(self, *inputs: Tensor) -> Tensor:
        images, size = inputs[0].permute(0, 3, 1, 2).float(), self.encoder.image_size
        rows, columns = (torch.arange(length) + 0.5 for length in images.shape[2:])
        step = (rows[-1].minimum(columns[-1]) + 0.5) / size
        offsets = (torch.arange(size) + 0.5 - size / 2) * step

        def weights(places: Tensor) -> Tensor:
            distances = (places[:, None] - (places[-1] + 0.5) / 2 - offsets).abs()
            triangle = (1 - distances / step.clamp(min=1)).relu()
            return triangle / triangle.sum(dim=0)

        # Pillow rounds halves upwards, after each pass.
        images = (images @ weights(columns) + 0.5).floor()
        images = (weights(rows).T @ images + 0.5).floor()
        mean, std = map(self.encoder.get_buffer, ("mean", "std"))
        return self.encoder.backbone((images / 255 - mean) / std)

    def feed(self, batch: Tensor) -> Feed:
        return {"images": to_uint8(batch).contiguous().numpy()}

    def samples(self) -> Tensor:
        return to_float(to_uint8(super().samples()))

    def example(self) -> tuple[Tensor, ...]:
        size = self.encoder.image_size
        return (torch.zeros(2, size + 5, size + 8, 3, dtype=torch.uint8),)

    def preprocessing(self) -> dict[str, Any]:
        steps = super().preprocessing()
        return steps | {
            "steps": "upright RGB",
            "steps_in_graph": steps["steps"].removeprefix("upright RGB; "),
            "input": "images: uint8 [batch, height, width, 3]",
        }


class TokenIds(Interface):
    """Takes a tokenizer's ids and mask, of any length, and averages windows as `TextEncoder` does.

    Empty windows are encoded too, with no weight, so that no shape depends on the values.
    """

    axes: ClassVar = {name: {0: "batch", 1: "tokens"} for name in ("input_ids", "attention_mask")}
    encoder: TextEncoder

    def __init__(self, encoder: Encoder, head: nn.Module | None) -> None:
        super().__init__(encoder, head)
        self.room, self.marks = self.encoder.form.room, self.encoder.form.marks

    def features(self, *inputs: Tensor) -> Tensor:
        (ids, mask), (before, after), room = inputs, self.marks, self.room
        count, length = ids.shape
        totals = mask.sum(dim=1)[:, None, None] - len(before) - len(after)
        # No tokens at all would abort onnxruntime, and the exporter drops a limit of 1 or 2.
        text = torch.sym_max(length - len(before) - len(after), 3)
        places = torch.arange(0, text, room)[:, None] + torch.arange(torch.sym_min(text, room))
        firsts = (mask.cumsum(dim=1) == 0).sum(dim=1, keepdim=True) + len(before)
        sources = (firsts + places.flatten()).clamp(max=length)
        windows = F.pad(ids, (0, 1)).gather(1, sources).reshape(count, *places.shape)
        present = places < totals
        # An empty window keeps one token, or pooling would divide by zero.
        windows = windows.where(present | (places % room == 0), PAD).flatten(0, 1)
        features = self.encoder.backbone(self.encoder.normalized(windows))
        shares = present.sum(dim=2, keepdim=True) / totals.clamp(min=1)
        return (features.reshape(count, -1, self.encoder.width) * shares).sum(dim=1)

    def feed(self, batch: Tensor) -> Feed:
        ids = self.encoder.normalized(batch[:, : max(1, int((batch != PAD).sum(dim=1).max()))])
        return {
            "input_ids": ids.clamp(min=0).numpy(),
            "attention_mask": (ids != PAD).long().numpy(),
        }

    def samples(self) -> Tensor:
        """Return texts of several windows, of one token, of one window, and of part of one."""
        ids, room = self.encoder.samples(8)[::2], self.room
        lengths = torch.tensor([[2 * room + 3], [1], [room], [1 + room // 3]])
        places = torch.arange(2 * room + 3)
        return ids[:, places % ids.shape[1]].where(places < lengths, PAD)

    def preprocessing(self) -> dict[str, Any]:
        return {
            "text": self.encoder.form.text_steps,
            "steps": "tokenise, with special tokens and without truncation; pad",
            "steps_in_graph": "encode a window at a time; average the windows by their tokens",
            "window": self.encoder.form.window,
            "input": "input_ids, attention_mask: int64 [batch, tokens]",
        }

    def tokenizer_file(self) -> bytes:
        """Return the JSON of a tokenizer that pads a batch, and never truncates."""
        tokenizer = copy.deepcopy(self.encoder.form.tokenizer)
        tokenizer.enable_padding(pad_id=0, pad_token=tokenizer.id_to_token(0))
        return str(tokenizer.to_str()).encode()


def interface_of(encoder: Encoder, head: nn.Module | None, preprocess: bool) -> Interface:
    """Return the module to export for this encoder."""
    if isinstance(encoder, TextEncoder):
        require(not preprocess, "--preprocess is for images. Leave it out for text.")
        return TokenIds(encoder, head)
    return (Pixels if preprocess else Interface)(encoder, head)
