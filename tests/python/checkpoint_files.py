"""Checkpoints written in NumPy alone from the formats' descriptions, each with the values that it stands for."""

import json
import struct

import ml_dtypes
import numpy as np
from reference import bit_stream, values_of

TYPES = {"uint8": "U8", "int8": "I8", "int32": "I32", "int64": "I64", "float16": "F16", "float32": "F32"}
TYPES |= {"bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
LAYER = "model.layers.0.mlp.up_proj"


def safetensors_bytes(tensors, change=None):
    """Tensors lie at any alignment. `change` may spoil the header."""
    header, data = {}, b""
    for name, array in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": TYPES[array.dtype.name], "shape": list(array.shape), "data_offsets": offsets}
        data += array.tobytes()
    if change:
        change(header)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def read_safetensors(path):
    content, dtypes = path.read_bytes(), {short: np.dtype(name) for name, short in TYPES.items()}
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    metadata, data = header.pop("__metadata__"), content[start:]
    return metadata, {
        name: np.frombuffer(data[slice(*own["data_offsets"])], dtypes[own["dtype"]]).reshape(own["shape"])
        for name, own in header.items()
    }


def write_folder(folder, tensors, config, layer=LAYER):
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(safetensors_bytes({f"{layer}.{k}": v for k, v in tensors.items()}))
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def gguf_bytes(tensors, keys=b"", key_count=0):
    """`tensors` has (type's number, shape, bytes) by name."""
    head, data = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), key_count) + keys, b""
    for name, (kind, shape, content) in tensors.items():
        data += bytes(-len(data) % 32)
        head += struct.pack(f"<Q{len(name)}sI", len(name), name.encode(), len(shape))
        head += struct.pack(f"<{len(shape)}QIQ", *shape[::-1], kind, len(data))
        data += content
    return head + bytes(-len(head) % 32) + data


def words(fields, bits):
    """Each row as a bit stream, in int32."""
    stream = bit_stream(fields, bits)
    return np.pad(stream, ((0, 0), (0, -stream.shape[1] % 4))).copy().view(np.int32)


def whole_words(fields, bits):
    """The same where no field straddles two words."""
    each = 32 // bits
    return words(np.pad(fields, ((0, 0), (0, -fields.shape[1] % each))).reshape(-1, each), bits).reshape(
        len(fields), -1
    )


def nibbles(codes):
    return (codes[..., 0::2] | codes[..., 1::2] << 4).astype(np.uint8)


def integers(bits, n, k, group, symmetric, shuffled, least_zero=0):
    rng = np.random.default_rng([bits, n, k])
    groups = np.arange(k, dtype=np.int32) // (k if group < 0 else group)
    shape = (n, groups[-1] + 1)
    groups = rng.permutation(groups) if shuffled else groups
    codes, scales = rng.integers(0, 2**bits, (n, k)), rng.uniform(0.01, 0.05, shape).astype(np.float16)
    zeros = np.full(shape, 2 ** (bits - 1)) if symmetric else rng.integers(least_zero, 2**bits, shape)
    return codes, scales, zeros, groups, np.float32(codes - zeros[:, groups]) * np.float32(scales)[:, groups]


def gptq(bits=4, version=1, symmetric=False, shuffled=False, group=128, least_zero=1, n=64, k=320):
    codes, scales, zeros, groups, values = integers(bits, n, k, group, symmetric, shuffled, least_zero)
    qzeros = words(zeros.T, bits)
    if version == 1:
        by_word = (qzeros.view(np.uint32) - np.uint32(0xFFFFFFFF // (2**bits - 1))).view(np.int32)
        qzeros = words(zeros.T - 1 & 7, 3) if bits == 3 else by_word
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": shuffled}
    config |= {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    config |= {} if least_zero else {"meta": {"quantizer": ["gptqmodel:1.4.0"]}}
    return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups}, config, values


def awq(n=40, k=256):
    codes, scales, zeros, _, values = integers(4, n, k, 64, False, False)
    order = (np.arange(0, n, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    tensors = {"qweight": words(codes.T[:, order], 4), "qzeros": words(zeros.T[:, order], 4), "scales": scales.T}
    return tensors, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": True}, values


def auto_round(packing, layer):
    """The layer's own settings override those of the model."""
    tensors, own, values = layer
    config = {"quant_method": "auto-round", "packing_format": packing, "bits": 4, "group_size": 32, "sym": False}
    config["extra_config"] = {LAYER: {key: own[key] for key in ("bits", "group_size")}, "lm_head": {"bits": 16}}
    return {name: tensor for name, tensor in tensors.items() if name != "g_idx"}, config, values


def compressed_config(kind, **weights):
    return {"quant_method": "compressed-tensors", "format": kind, "config_groups": {"first": {"weights": weights}}}


def pack_quantized(bits=4, symmetric=True, shuffled=False, group=32, pack=words):
    codes, scales, zeros, groups, values = integers(bits, 37, 200, group, symmetric, shuffled)
    tensors = {"weight_packed": pack(codes, bits), "weight_scale": scales, "weight_shape": np.int64(codes.shape)}
    tensors |= {} if symmetric else {"weight_zero_point": pack(zeros.T, bits).T}
    tensors |= {"weight_g_idx": groups} if shuffled else {}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "actorder": "group" if shuffled else None}
    weights |= {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    return tensors, compressed_config("pack-quantized", **weights), values


def fp8(rows, columns, shape=None, dtype=E4M3, name="weight_scale_inv"):
    rng = np.random.default_rng(rows)
    weight = (rng.standard_normal((200, 300)) * 50).astype(dtype)
    scales = rng.uniform(0.001, 0.01, (-(-200 // rows), -(-300 // columns))).astype(BF16)
    values = np.float32(weight) * np.float32(scales).repeat(rows, 0).repeat(columns, 1)[:200, :300]
    config = {"quant_method": "fp8", "weight_block_size": [rows, columns] if shape is None else None}
    return {"weight": weight, name: scales.reshape(scales.shape if shape is None else shape)}, config, values


def nvfp4(modelopt):
    rng = np.random.default_rng(1)
    codes, scales = rng.integers(0, 16, (24, 96)), (2.0 ** rng.uniform(-9, 8.5, (24, 6))).astype(E4M3)
    values = values_of("e2m1")[codes] * np.float32(scales).repeat(16, 1) / np.float32(4096)
    if modelopt:
        tensors = {"weight": nibbles(codes), "weight_scale": scales, "weight_scale_2": np.array(2.0**-12, np.float32)}
        return tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, values
    tensors = {"weight_packed": nibbles(codes), "weight_scale": scales, "weight_global_scale": np.float32([4096])}
    return tensors, compressed_config("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16), values


def gpt_oss(shape=(3, 24, 96), seed=2):
    rng = np.random.default_rng(seed)
    codes, scales = rng.integers(0, 16, shape), rng.integers(118, 124, (*shape[:2], shape[2] // 32), np.uint8)
    values = values_of("e2m1")[codes] * np.float32(2.0 ** (scales - 127.0)).repeat(32, 2)
    return {"blocks": nibbles(codes).reshape(*scales.shape, 16), "scales": scales}, {"quant_method": "mxfp4"}, values


def bitnet(kind):
    codes = np.random.default_rng(3).integers(0, 3, (40, 128))
    packed = sum(codes[10 * i : 10 * i + 10] << 2 * i for i in range(4)).astype(np.uint8)
    scale = np.array([7.3], BF16)
    values = (np.divide if kind == "bitlinear" else np.multiply)(np.float32(codes - 1), np.float32(scale))
    return {"weight": packed, "weight_scale": scale}, {"quant_method": "bitnet", "linear_class": kind}, values


WRITERS = {
    **{f"gptq {bits} bits": lambda bits=bits: gptq(bits) for bits in (2, 3, 4, 8)},
    **{f"gptq {bits} bits, zero of 0": lambda bits=bits: gptq(bits, least_zero=0) for bits in (2, 3, 4, 8)},
    "gptq v2, act-order": lambda: gptq(3, version=2, shuffled=True, least_zero=0),
    "gptq symmetric, by row": lambda: gptq(symmetric=True, group=-1),
    "awq": awq,
    "auto-round": lambda: auto_round("auto_round", gptq(3, version=2, least_zero=0)),
    "auto-round as gptq": lambda: auto_round("auto_round:auto_gptq", gptq(8)),
    "auto-round as gptq v2": lambda: auto_round("auto_round:gptqmodel", gptq(2, version=2, least_zero=0)),
    "auto-round as awq": lambda: auto_round("auto_round:auto_awq", awq()),
    **{f"pack-quantized {bits} bits": lambda bits=bits: pack_quantized(bits, bits % 2 == 0) for bits in range(2, 9)},
    "pack-quantized, act-order": lambda: pack_quantized(4, False, True),
    "pack-quantized, by row": lambda: pack_quantized(8, group=-1),
    "pack-quantized, whole words": lambda: pack_quantized(6, False, pack=whole_words),
    "fp8 blocks": lambda: fp8(128, 128),
    "fp8 rows": lambda: fp8(1, 300, (200,), name="weight_scale"),
    "fp8 tensor": lambda: fp8(200, 300, ()),
    "e5m2": lambda: fp8(200, 300, (1,), ml_dtypes.float8_e5m2),
    "nvfp4": lambda: nvfp4(False),
    "modelopt": lambda: nvfp4(True),
    "gpt-oss": gpt_oss,
    "bitlinear": lambda: bitnet("bitlinear"),
    "autobitlinear": lambda: bitnet("autobitlinear"),
}
