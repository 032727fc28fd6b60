from typing import Any

import torch
from bitlathe._embedding import embedding, float_name
from bitlathe._weight import Weight
from bitlathe.errors import InvalidValue
from bitlathe.nn._packed import Packed
from torch import Tensor


def looks_up_rows(module: Any) -> bool:
    """Whether that is all that it does, but for the factor that Gemma's and their likes have."""
    kind = type(module)
    is_plain = kind.forward is torch.nn.Embedding.forward or kind.__name__.endswith("ScaledWordEmbedding")
    return is_plain and module.max_norm is None and len(list(module.parameters())) == 1


class ScaledEmbedding(torch.nn.Embedding):  # type: ignore[misc]
    """What an Embedding with a scale becomes when its weight is written."""

    def forward(self, input: Tensor) -> Any:
        rows = super().forward(input)
        return rows * rows.new_full((), self.embed_scale)


class Embedding(Packed, torch.nn.Embedding):  # type: ignore[misc]
    """Rows of a frozen weight, in `dtype`, and then times `scale`. Models read `padding_idx`, which changes nothing."""

    def __init__(
        self, weight: Weight, dtype: Any = torch.float32, scale: Any = None, padding_idx: int | None = None
    ) -> None:
        super().__init__(weight, getattr(torch, float_name("dtype", dtype)))
        if len(weight.shape) != 2:
            raise InvalidValue(f"an Embedding takes a weight [N, K], but this one has shape {list(weight.shape)}")
        self.num_embeddings, self.embedding_dim = weight.shape
        self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse = None, 2.0, False, False
        # PEFT looks for transformers' name, to scale an adapter too.
        self.embed_scale, self.padding_idx = None if scale is None else float(scale), padding_idx

    def _plain_class(self) -> Any:
        return torch.nn.Embedding if self.embed_scale is None else ScaledEmbedding

    def reset_parameters(self) -> None:
        """The weight is frozen."""

    def forward(self, input: Tensor) -> Any:
        rows = embedding(input, self.packed, self.floats)
        return rows if self.embed_scale is None else rows * rows.new_full((), self.embed_scale)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.packed.dtype.partition(':')[0]}"
