"""Writes small valid checkpoints into FOLDER/safetensors and FOLDER/gguf, for the fuzzer to start from."""

import json
import sys
from pathlib import Path

import bitlathe as bl
import gguf
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
import checkpoint_files as files  # noqa: E402
from reference import Case  # noqa: E402


def bitsandbytes():
    state = {"shape": [4, 48], "blocksize": 64, "nested_blocksize": 2, "nested_offset": 0.5}
    sizes = {"quant_map": 16, "nested_absmax": 2, "nested_quant_map": 256}
    tensors = {f"weight.{name}": np.arange(size, dtype=np.float32) for name, size in sizes.items()}
    tensors |= {"weight": np.zeros((96, 1), np.uint8), "weight.absmax": np.uint8([1, 2, 3])}
    tensors["weight.quant_state.bitsandbytes__nf4"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    return tensors, {"quant_method": "bitsandbytes"}


def write_safetensors(folder):
    layers = [write()[:2] for write in files.WRITERS.values()] + [files.gptq(n=8, k=32, group=16)[:2], bitsandbytes()]
    layers.append(({"weight": np.ones((2, 16), np.int8), "SCB": np.ones(2, np.float32)}, None))
    for i, (tensors, config) in enumerate(layers):
        names = [f"m.experts.0.{name}" for name in ("w1", "w2", "w3")] if i == len(layers) - 3 else ["a"]
        content = files.safetensors_bytes({f"{name}.{key}": own for name in names for key, own in tensors.items()})
        (folder / str(i)).write_bytes(json.dumps({"quantization_config": config}).encode() + b"\0" + content)
    w = Case("int3", 4, 40, 16, zeros="whole", offsets=np.float16, global_scale=True, shuffled=True).make("cpu")[0]
    bl.save(folder / "own", {"w": w, "x": np.ones(3)})


def write_gguf(folder):
    for kind, (_, size) in gguf.GGML_QUANT_SIZES.items():
        writer = gguf.GGUFWriter(folder / kind.name, "llama")
        writer.add_embedding_length(4), writer.add_feed_forward_length(8), writer.add_block_count(1)
        writer.add_context_length(8), writer.add_head_count(2), writer.add_layer_norm_rms_eps(0.1)
        writer.add_token_list(["a", "b"])
        writer.add_tensor("blk.0.attn_q.weight", np.ones((4, 2 * size), np.uint8), raw_dtype=kind)
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


for name, write in (("safetensors", write_safetensors), ("gguf", write_gguf)):
    (folder := Path(sys.argv[1], name)).mkdir(parents=True, exist_ok=True)
    write(folder)
