"""vLLM's quantization methods: for linear layers, the vocabulary's layers, and experts."""

from typing import Any

import torch
from bitlathe._eager import run_experts
from bitlathe._matmul import warmup
from bitlathe._vllm._operators import Matrix
from bitlathe._vllm._packing import is_quantized, packed, random_weight, whole_windows
from bitlathe._vllm._stand_ins import StandIn, Target
from bitlathe._weight import Weight
from bitlathe.errors import InvalidValue
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.activation import apply_moe_activation
from vllm.model_executor.layers.linear import LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.utils import set_weight_attrs


def add_target(layer: Any, name: str, target: Target, attributes: dict[str, Any]) -> None:
    layer.register_parameter(name, torch.nn.Parameter(target.stand_in(), requires_grad=False))
    set_weight_attrs(getattr(layer, name), attributes)


def refuse_reloading(layer: Any) -> None:
    """The first load replaces every stand-in. vLLM would put them back, fill them, and keep the old weights."""
    if any(isinstance(parameter, StandIn) for parameter in layer.parameters(recurse=False)):
        raise InvalidValue("bitlathe's weights cannot be loaded again in place; start vLLM anew")


class LinearMethod(LinearMethodBase):  # type: ignore[misc]
    """`dummy` is the checkpoint's settings, if it has no weights to load."""

    for_floats = UnquantizedLinearMethod

    def __init__(self, name: str, dummy: dict[str, Any] | None) -> None:
        self.name, self.dummy = name, dummy
        self.matrix: Any = None

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: Any,
        **attributes: Any,
    ) -> None:
        self.width, self.columns, self.dtype = sum(output_partition_sizes), input_size_per_partition, params_dtype
        target = Target(self.name, (self.width, self.columns), params_dtype)
        add_target(layer, "weight", target, {"input_dim": 1, "output_dim": 0} | attributes)

    def rows_in_checkpoint(self, layer: Any) -> int:
        return self.width

    def pack(self, layer: Any, target: Target, activation: str | None = None) -> Matrix | None:
        """None for a layer in floats. The result has the activation only if it could be fused."""
        if self.dummy is not None:
            weight = random_weight(target, self.dummy)
            return None if weight is None else Matrix([weight], envs.VLLM_BATCH_INVARIANT, activation)
        if not is_quantized(target):
            return None
        parts = packed(target, self.rows_in_checkpoint(layer), activation is not None)
        is_interleaved = len(parts) == 1 and len(target.pieces) == 2
        return Matrix(parts, envs.VLLM_BATCH_INVARIANT, activation if is_interleaved else None)

    def install(self, layer: Any, matrix: Matrix | None) -> None:
        target = layer.weight.owner
        del layer.weight
        if matrix is None:
            if not target.is_plain and self.dummy is None:
                whole_windows(target, self.rows_in_checkpoint(layer))
            layer.weight = torch.nn.Parameter(target.floats(), requires_grad=False)
            layer.quant_method = self.for_floats()
            return
        # vLLM asks this parameter for a quantized layer's device.
        layer.weight_packed = torch.nn.Parameter(torch.empty(0, dtype=torch.int32, device=target.device), False)
        layer._use_min_latency_gemm = False  # DeepSeek's layer took the stand-in for floats, and would read `weight`
        self.matrix, self.number = matrix, matrix.number
        self.width //= 2 if matrix.activation else 1

    def process_weights_after_loading(self, layer: Any) -> None:
        refuse_reloading(layer)

    def apply(self, layer: Any, x: Tensor, bias: Any = None) -> Any:
        return torch.ops.bitlathe.vllm_linear(x, self.number, self.width, bias)


class VocabularyMethod(LinearMethod):
    for_floats = UnquantizedEmbeddingMethod

    def rows_in_checkpoint(self, layer: Any) -> int:
        return int(layer.num_org_embeddings_per_partition)

    def pack(self, layer: Any, target: Target, activation: str | None = None) -> Matrix | None:
        return None if self.dummy is not None else super().pack(layer, target)

    def embedding(self, layer: Any, ids: Tensor) -> Any:
        return torch.ops.bitlathe.vllm_embedding(ids, self.number, self.columns, self.dtype)


class ExpertsMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """vLLM calls it from inside an operator of its own."""

    STACKS = ("w13_weight", "w2_weight")

    def __init__(self, moe: Any, name: str, dummy: dict[str, Any] | None) -> None:
        super().__init__(moe)
        if moe.has_bias or moe.swiglu_limit is not None or moe.is_lora_enabled:
            raise InvalidValue(f"the experts '{name}' have a bias, a clamp or a LoRA, which the plug-in cannot apply")
        self.name, self.dummy = name, dummy

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: Any,
        **attributes: Any,
    ) -> None:
        inner = intermediate_size_per_partition
        shapes = (inner * (2 if self.moe.is_act_and_mul else 1), hidden_size), (hidden_size, inner)
        for name, shape in zip(self.STACKS, shapes, strict=True):
            add_target(layer, name, Target(f"{self.name}.{name}", (num_experts, *shape), params_dtype), attributes)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def _packed(self, target: Target) -> list[Weight]:
        if self.dummy is not None and (weight := random_weight(target, self.dummy)) is not None:
            return [weight]
        if self.dummy is not None:
            target.floats()
        return packed(target, target.shape[1])

    def install(self, layer: Any) -> None:
        self.up, (self.down,) = (self._packed(getattr(layer, name).owner) for name in self.STACKS)
        for name in self.STACKS:
            delattr(layer, name)

    def process_weights_after_loading(self, layer: Any) -> None:
        refuse_reloading(layer)

    def warm_up(self, tokens: int, dtype: Any) -> None:
        for stack in (*self.up, self.down):
            warmup(stack, tokens, dtype)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Any:
        if layer.apply_router_weight_on_input:
            x, topk_weights = (x[:, None] * topk_weights[..., None]).to(x.dtype), torch.ones_like(topk_weights)
        if layer.expert_map is not None:  # another rank's expert becomes the first one here, and counts for nothing
            local = layer.expert_map[topk_ids]
            topk_ids, topk_weights = local.clamp(min=0), topk_weights * (local >= 0)
        parts = [run_experts(x, stack, topk_ids, None, None, None) for stack in self.up]
        inner = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        activated = x.new_empty((*topk_ids.shape, self.down.shape[-1]))
        apply_moe_activation(layer.activation, activated.flatten(0, 1), inner.flatten(0, 1))
        return run_experts(activated, self.down, topk_ids, topk_weights, None, None)
