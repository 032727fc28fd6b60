# An array is a DLPack capsule, or (address, dtype name, shape, strides in bytes) on the host.
# Weights and the arrays that bitlathe owns are capsules.

version: str

def quantize(a: object, format: str, group_size: object, stream: int, /) -> object: ...
def from_codes(
    codes: object,
    format: str,
    scales: object,
    zeros: object,
    offsets: object,
    global_scale: object,
    g_idx: object,
    group_size: int | None,
    block_rows: int,
    stream: int,
    /,
) -> object: ...
def describe_weight(weight: object, /) -> tuple[tuple[int, ...], str, str, int]: ...
def move_weight(weight: object, device: str, /) -> object: ...
def dequantize(weight: object, /) -> object: ...
def warmup(
    weight: object,
    max_m: int,
    dtypes: tuple[str, ...],
    activations: str | None,
    batch_invariant: bool,
    out_dtype: str | None,
    /,
) -> None: ...
def codebook(values: object, stream: int, /) -> str: ...
def plans(weight: object, m: int, dtype: str, batch_invariant: bool, /) -> tuple[tuple[int, ...], ...]: ...
def compile_plan(weight: object, plan: tuple[int, ...], dtype: str, target: str, /) -> None: ...
def result_dtype(x: object, weight: object, scaled_or_biased: bool, /) -> str: ...
def matmul(
    x: object,
    weight: object,
    out: object,
    bias: object,
    activations: str | None,
    batch_invariant: bool,
    stream: int,
    plan: tuple[int, ...] | None,
    x_scales: object,
    on_openmp: bool,
    /,
) -> None: ...
def dense_matmul(x: object, w: object, y: object, /) -> None: ...
def empty(shape: tuple[int, ...], dtype: str, device: str, /) -> object: ...
def describe_array(array: object, /) -> tuple[tuple[int, ...], str, str]: ...
def export_array(owned: object, synchronize: bool, /) -> object: ...
def launch(
    sources: tuple[tuple[str, str, int], ...],
    name: str,
    constants: tuple[tuple[str, object], ...],
    arguments: tuple[tuple[str, object], ...],
    device: str | None,
    stream: int,
    read_only: tuple[str, ...],
    /,
) -> None: ...
