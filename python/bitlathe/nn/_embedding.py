from typing import Any

import torch
from bitlathe._embedding import embedding, float_name
from bitlathe._weight import Weight
from bitlathe.errors import InvalidValue
from bitlathe.nn._packed import Packed, torch_device_of
from torch import Tensor


def looks_up_rows(module: Any) -> bool:
    """Whether that is all that it does, but for the factor that Gemma's and their likes have."""
    kind = type(module)
    is_plain = kind.forward is torch.nn.Embedding.forward or kind.__name__.endswith("ScaledWordEmbedding")
    return is_plain and module.max_norm is None and len(list(module.parameters())) == 1


class Embedding(Packed):
    """Rows of a frozen weight, in `dtype`, and then times `scale`. Models read `padding_idx`, which changes nothing."""

    def __init__(
        self, weight: Weight, dtype: Any = torch.float32, scale: Any = None, padding_idx: int | None = None
    ) -> None:
        super().__init__(weight)
        if len(weight.shape) != 2:
            raise InvalidValue(f"an Embedding takes a weight [N, K], but this one has shape {list(weight.shape)}")
        self.num_embeddings, self.embedding_dim = weight.shape
        self.scale, self.padding_idx = None if scale is None else float(scale), padding_idx
        like = torch.empty(0, dtype=getattr(torch, float_name("dtype", dtype)), device=torch_device_of(weight.device))
        self.register_buffer("_like", like, persistent=False)  # it follows the model to another dtype

    def forward(self, input: Tensor) -> Any:
        rows = embedding(input, self.weight, self._like.dtype)
        return rows if self.scale is None else rows * rows.new_full((), self.scale)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.weight.dtype.partition(':')[0]}"
