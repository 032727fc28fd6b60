"""Writes language models of published shapes with random codes, for timing where no real model can be fetched.

    python bench/llm_models.py FOLDER --shape llama-3-8b --kinds q4_k_m q4_0 int4

The weights are centred on zero with a standard deviation of 0.02, so activations keep an ordinary size in float16.
No model has a tokenizer. Needs NumPy and `gguf`.
"""

import argparse
import dataclasses
import functools
import json
import math
import os
import struct
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

STD = 0.02
ROUTED_STD = 50.0  # of an embedding. It outweighs what the layers add, or every token would get the same experts
NORM_EPSILON = 1e-5
GROUP_SIZE = 128
# A tensor repeats a pool of random blocks. Its length is a prime above any N, so no two rows of a matrix are equal.
POOL_BLOCKS = 131_101
POOL_NUMBERS = 4_194_301
KINDS = ("q4_k_m", "q4_0", "mxfp4", "int4", "bfloat16")
FOLDERS = ("int4", "bfloat16")


@dataclasses.dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    vocabulary: int
    context: int
    rope_base: float
    tied: bool
    head_width: int
    architecture: str = "llama"  # as GGUF names it
    experts: int = 0  # each of `mlp_width`
    top_k: int = 0
    keys: tuple[tuple[str, Any], ...] = ()  # more of GGUF's

    def is_recurrent(self, layer: int) -> bool:
        return self.architecture == "qwen35" and layer % 4 != 3

    def matrices(self, layer: int = 0) -> list[tuple[str, str, int, int]]:
        """GGUF's name, transformers' name, N and K."""
        queries, keys = self.heads * self.head_width, self.kv_heads * self.head_width
        attention = [
            ("attn_q", "self_attn.q_proj", queries * (2 if self.architecture == "qwen35" else 1), self.width),
            ("attn_k", "self_attn.k_proj", keys, self.width),
            ("attn_v", "self_attn.v_proj", keys, self.width),
            ("attn_output", "self_attn.o_proj", self.width, queries),
        ]
        recurrence = [
            ("attn_qkv", "linear_attn.in_proj_qkv", 3 * DELTA_WIDTH, self.width),
            ("attn_gate", "linear_attn.in_proj_z", DELTA_WIDTH, self.width),
            ("ssm_beta", "linear_attn.in_proj_b", DELTA_HEADS, self.width),
            ("ssm_alpha", "linear_attn.in_proj_a", DELTA_HEADS, self.width),
            ("ssm_out", "linear_attn.out_proj", self.width, DELTA_WIDTH),
        ]
        return [
            *(recurrence if self.is_recurrent(layer) else attention),
            ("ffn_gate", "mlp.gate_proj", self.mlp_width, self.width),
            ("ffn_up", "mlp.up_proj", self.mlp_width, self.width),
            ("ffn_down", "mlp.down_proj", self.width, self.mlp_width),
        ]

    def vectors(self, layer: int) -> dict[str, tuple[str, tuple[int, ...]]]:
        """What GGUF keeps in float32, with its role and its shape."""
        mlp_norm = "post_attention_norm" if self.architecture in ("gpt-oss", "qwen35") else "ffn_norm"
        found: dict[str, tuple[str, tuple[int, ...]]] = {}
        found |= {f"{name}.weight": ("norms", (self.width,)) for name in ("attn_norm", mlp_norm)}
        if self.is_recurrent(layer):
            found |= {"ssm_conv1d.weight": ("taps", (3 * DELTA_WIDTH, 4)), "ssm_a": ("rates", (DELTA_HEADS,))}
            found |= {"ssm_dt.bias": ("floats", (DELTA_HEADS,)), "ssm_norm.weight": ("norms", (128,))}
        elif self.architecture.startswith("qwen"):
            found |= {f"attn_{each}_norm.weight": ("norms", (self.head_width,)) for each in "qk"}
        if self.experts:
            found["ffn_gate_inp.weight"] = ("floats", (self.experts, self.width))
        if self.architecture == "gpt-oss":
            found |= {"attn_sinks.weight": ("floats", (self.heads,)), "ffn_gate_inp.bias": ("floats", (self.experts,))}
            for name, _, n, _ in self.matrices():
                is_stack = name.startswith("ffn")
                found[name + "_exps" * is_stack + ".bias"] = ("floats", (self.experts, n) if is_stack else (n,))
        return found


DELTA_HEADS, DELTA_WIDTH = 16, 16 * 128
QWEN_3_5_KEYS = {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.inner_size": DELTA_WIDTH}
QWEN_3_5_KEYS |= {"ssm.group_count": DELTA_HEADS, "ssm.time_step_rank": DELTA_HEADS, "rope.dimension_count": 64}
GPT_OSS_KEYS = {"attention.sliding_window": 128, "rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
GPT_OSS_KEYS |= {"rope.scaling.original_context_length": 4096}
SHAPES = {  # The Llamas have the context of Llama 3.1, without its scaling of the rotation.
    "llama-3-8b": Shape(32, 4096, 14336, 32, 8, 128256, 131072, 500000.0, False, 128),
    "llama-3.2-1b": Shape(16, 2048, 8192, 32, 8, 128256, 131072, 500000.0, True, 64),
    "smollm2-135m": Shape(30, 576, 1536, 9, 3, 49152, 8192, 100000.0, True, 64),
    "qwen3-30b-a3b": Shape(48, 2048, 768, 32, 4, 151936, 40960, 1e6, False, 128, "qwen3moe", 128, 8),
    "gpt-oss-20b": Shape(
        24, 2880, 2880, 64, 8, 201088, 131072, 150000.0, False, 64, "gpt-oss", 32, 4, (*GPT_OSS_KEYS.items(),)
    ),
    "qwen3.5-0.8b": Shape(
        24,
        1024,
        3584,
        8,
        2,
        248320,
        262144,
        1e7,
        True,
        256,
        "qwen35",
        keys=(*QWEN_3_5_KEYS.items(), ("rope.dimension_sections", [11, 11, 10, 0])),
    ),
}


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str  # as the file's format names it
    pool: NDArray[Any]  # a block or a number for each index of the first axis
    size: int  # in bytes


def bfloat16(values: NDArray[Any]) -> NDArray[np.uint16]:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def uniform_std(bits: int) -> float:
    return 2.0**bits / math.sqrt(12)


def pack_q4_k_sub_scales(scales: NDArray[Any], mins: NDArray[Any]) -> NDArray[np.uint8]:
    """Bytes 0 to 7 hold the first four scales and mins under the top 2 bits of the last four; 8 to 11, the rest."""
    whole = [values[:, :4] | values[:, 4:] >> 4 << 6 for values in (scales, mins)]
    return np.hstack([*whole, scales[:, 4:] & 15 | (mins[:, 4:] & 15) << 4]).astype(np.uint8)


@functools.cache
def block_pool(dtype: str, std: float) -> NDArray[np.uint8]:
    """Random blocks of a GGUF type. Where the codes' mean is not zero, scales have both signs, as in real files."""
    rng = np.random.default_rng(0)
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]][1]
    blocks = np.frombuffer(rng.bytes(POOL_BLOCKS * size), np.uint8).reshape(-1, size).copy()
    scales = std * rng.uniform(0.8, 1.2, (POOL_BLOCKS, 1))

    def signs(count: int) -> NDArray[Any]:
        return rng.choice([-1, 1], (POOL_BLOCKS, count))

    def float16(values: NDArray[Any]) -> NDArray[np.uint8]:
        return values.astype(np.float16).view(np.uint8)

    if dtype == "Q4_K":
        sub_scales = rng.integers(36, 61, (POOL_BLOCKS, 8))
        scales /= 48 * uniform_std(4)
        blocks[:, :4] = float16(scales * [1, 7.5])  # 7.5 is the mean code
        blocks[:, 4:16] = pack_q4_k_sub_scales(sub_scales, sub_scales + rng.integers(-3, 4, sub_scales.shape))
    elif dtype == "MXFP4":
        blocks[:, 0] = 120  # 2^-7, and E2M1's values have a deviation of 2.9
    elif dtype == "Q6_K":
        blocks[:, -18:-2] = (rng.integers(64, 128, (POOL_BLOCKS, 16)) * signs(16)).astype(np.int8).view(np.uint8)
        blocks[:, -2:] = float16(scales * signs(1) / (96 * uniform_std(6)))
    else:
        if dtype == "Q8_0":
            blocks[blocks == 128] = 0  # ggml's Q8_0 kernels assume that no code is -128
        blocks[:, :2] = float16(scales * signs(1) / uniform_std(int(dtype[1])))
    return blocks


@functools.cache
def number_pool(role: str) -> NDArray[Any]:
    rng = np.random.default_rng(0)
    if role == "codes":
        codes = rng.integers(1, 16, (2, 4 * POOL_NUMBERS), np.uint8)  # -7 to 7, biased by 8
        return np.asarray(codes[0] | codes[1] << 4).view(np.int32)
    if role == "scales":
        return bfloat16(STD / np.arange(-7, 8).std() * rng.uniform(0.8, 1.2, POOL_BLOCKS))
    if role == "norms":
        return rng.uniform(0.8, 1.2, POOL_BLOCKS).astype(np.float32)
    if role == "rates":
        return -rng.uniform(0.01, 1, POOL_BLOCKS).astype(np.float32)
    if role in ("floats", "taps"):
        return (STD if role == "floats" else 0.5) * rng.standard_normal(POOL_NUMBERS, np.float32)
    return bfloat16(STD * rng.standard_normal(POOL_NUMBERS, np.float32))


def append_tensors(path: Path, tensors: list[Tensor], alignment: int) -> None:
    """Writes each tensor after the header, straight from its pool, from a place in it that depends on the name."""

    def write(tensor: Tensor, offset: int) -> None:
        pool = tensor.pool.reshape(-1).view(np.uint8)
        start = zlib.crc32(tensor.name.encode()) % len(tensor.pool) * tensor.pool.strides[0]
        end = offset + tensor.size
        while offset < end:
            piece = pool[start : start + end - offset]
            mapped[offset : offset + len(piece)] = piece
            start, offset = 0, offset + len(piece)

    sizes = [path.stat().st_size, *(tensor.size for tensor in tensors)]
    *offsets, end = np.cumsum([-(-size // alignment) * alignment for size in sizes]).tolist()
    with path.open("r+b") as file, ThreadPoolExecutor(os.cpu_count()) as threads:
        os.posix_fallocate(file.fileno(), 0, end)
        mapped = np.memmap(file, np.uint8)  # write() would hold the file's lock, and so use one thread at a time
        list(threads.map(write, tensors, offsets))


def gguf_tensors(shape: Shape, kind: str) -> Iterator[Tensor]:
    """The types are those that `llama-quantize` chooses without an importance matrix. `mxfp4` is for experts alone."""

    def matrix(name: str, sizes: tuple[int, ...], more_bits: bool, std: float = STD) -> Tensor:
        if kind == "mxfp4":
            dtype = "MXFP4" if len(sizes) == 3 else "Q8_0"
        elif more_bits:
            dtype = "Q8_0" if sizes[-1] % 256 else "Q6_K"
        else:
            dtype = "Q4_0" if kind == "q4_0" else "Q5_0" if sizes[-1] % 256 else "Q4_K"
        columns, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
        return Tensor(f"{name}.weight", sizes, dtype, block_pool(dtype, std), math.prod(sizes) // columns * size)

    def floats(name: str, role: str, sizes: tuple[int, ...]) -> Tensor:
        return Tensor(name, sizes, "F32", number_pool(role), 4 * math.prod(sizes))

    yield matrix("token_embd", (shape.vocabulary, shape.width), shape.tied, ROUTED_STD if shape.experts else STD)
    eighth = shape.layers // 8
    for layer in range(shape.layers):
        sensitive = layer < eighth or layer >= 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
        for name, (role, sizes) in shape.vectors(layer).items():
            yield floats(f"blk.{layer}.{name}", role, sizes)
        for name, _, n, k in shape.matrices(layer):
            more_bits = kind == "q4_k_m" and sensitive and name in ("attn_v", "ffn_down")
            if shape.experts and name.startswith("ffn"):
                yield matrix(f"blk.{layer}.{name}_exps", (shape.experts, n, k), more_bits)
            else:
                yield matrix(f"blk.{layer}.{name}", (n, k), more_bits)
    yield floats("output_norm.weight", "norms", (shape.width,))
    if not shape.tied:
        yield matrix("output", (shape.vocabulary, shape.width), more_bits=True)


def write_gguf(path: Path, shape: Shape, kind: str) -> None:
    writer = gguf.GGUFWriter(path, shape.architecture)
    writer.add_file_type(gguf.LlamaFileType["MOSTLY_MXFP4_MOE" if kind == "mxfp4" else f"MOSTLY_{kind.upper()}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    keys: dict[str, Any] = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "feed_forward_length": shape.mlp_width,
        "vocab_size": shape.vocabulary,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_width,
        "attention.value_length": shape.head_width,
        "attention.layer_norm_rms_epsilon": NORM_EPSILON,
        "rope.dimension_count": shape.head_width,
        "rope.freq_base": shape.rope_base,
    }
    if shape.experts:
        keys |= {"expert_count": shape.experts, "expert_used_count": shape.top_k}
        keys["expert_feed_forward_length"] = shape.mlp_width
    for key, value in (keys | dict(shape.keys)).items():
        value_type = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, value_type)
    writer.add_tokenizer_model("none")
    tensors = list(gguf_tensors(shape, kind))
    for name, sizes, dtype, _, size in tensors:
        writer.add_tensor_info(name, sizes, np.dtype(np.float32), size, gguf.GGMLQuantizationType[dtype])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    append_tensors(path, tensors, writer.data_alignment)


def folder_tensors(shape: Shape, kind: str) -> Iterator[Tensor]:
    def tensor(name: str, dtype: str, pool: NDArray[Any], *sizes: int) -> Tensor:
        return Tensor(name, sizes, dtype, pool, math.prod(sizes) * pool.itemsize)

    norms = bfloat16(number_pool("norms"))
    for name in ["model.embed_tokens"] if shape.tied else ["model.embed_tokens", "lm_head"]:
        yield tensor(f"{name}.weight", "BF16", number_pool("weights"), shape.vocabulary, shape.width)
    yield tensor("model.norm.weight", "BF16", norms, shape.width)
    for layer in (f"model.layers.{index}" for index in range(shape.layers)):
        yield tensor(f"{layer}.input_layernorm.weight", "BF16", norms, shape.width)
        yield tensor(f"{layer}.post_attention_layernorm.weight", "BF16", norms, shape.width)
        for _, name, n, k in shape.matrices():
            if kind == "bfloat16":
                yield tensor(f"{layer}.{name}.weight", "BF16", number_pool("weights"), n, k)
                continue
            yield tensor(f"{layer}.{name}.weight_packed", "I32", number_pool("codes"), n, k // 8)
            yield tensor(f"{layer}.{name}.weight_scale", "BF16", number_pool("scales"), n, k // GROUP_SIZE)
            yield Tensor(f"{layer}.{name}.weight_shape", (2,), "I64", np.array([[n, k]], np.int64), 16)


def int4_config(shape: Shape) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": GROUP_SIZE}
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_act": "silu",
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "max_position_embeddings": shape.context,
        "num_attention_heads": shape.heads,
        "num_hidden_layers": shape.layers,
        "num_key_value_heads": shape.kv_heads,
        "rms_norm_eps": NORM_EPSILON,
        "rope_theta": shape.rope_base,
        "tie_word_embeddings": shape.tied,
        "vocab_size": shape.vocabulary,
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head"],
        },
    }


def write_folder(folder: Path, shape: Shape, kind: str) -> None:
    """For int4 it is one of compressed-tensors, with the scales, the embedding and the head in bfloat16."""
    if shape.architecture != "llama":
        raise ValueError(f"{shape.architecture} is written only as GGUF")
    if kind == "int4" and shape.width % GROUP_SIZE:
        raise ValueError(f"a width of {shape.width} cannot be cut into groups of {GROUP_SIZE}: use a GGUF kind")
    folder.mkdir(exist_ok=True)
    config = {key: value for key, value in int4_config(shape).items() if kind == "int4" or "quantization" not in key}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tensors = sorted(
        folder_tensors(shape, kind), key=lambda tensor: -tensor.pool.itemsize
    )  # as safetensors orders them
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, sizes, dtype, _, size in tensors:
        entries[name] = {"dtype": dtype, "shape": sizes, "data_offsets": [offset, offset + size]}
        offset += size
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    append_tensors(folder / "model.safetensors", tensors, alignment=1)


def model_path(folder: Path, shape_name: str, kind: str, layers: int | None = None) -> Path:
    """The model's path in `folder`. It is written unless it is there already."""
    shape = dataclasses.replace(SHAPES[shape_name], layers=layers or SHAPES[shape_name].layers)
    name = f"{shape_name}-{layers}-layers-{kind}" if layers else f"{shape_name}-{kind}"
    path, unfinished = folder / (name if kind in FOLDERS else f"{name}.gguf"), folder / f"{name}.unfinished"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if kind in FOLDERS:
            write_folder(unfinished, shape, kind)
        else:
            write_gguf(unfinished, shape, kind)
        unfinished.rename(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=list(SHAPES), default="llama-3-8b")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["q4_k_m"])
    parser.add_argument("--layers", type=int, help="in place of the published number")
    options = parser.parse_args()
    for kind in options.kinds:
        try:
            print(model_path(options.folder, options.shape, kind, options.layers))
        except ValueError as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
