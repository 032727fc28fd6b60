"""Compiled models in float16 on a GPU, beside PyTorch and torch.compile under CUDA graphs, after checking each result.

The weights are random. A time is the host's, from the call until the result is ready.
"""

import argparse
import copy
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import bitlathe as bl
import torch
import transformers
from torch import Tensor

ROUNDS = 7
CASES = {  # the model, and its batch
    "resnet50": ("resnet", 1),
    "bert": ("bert", 1),
    "resnet50-128": ("resnet", 128),
    "dinov2": ("dinov2", 1),
    "whisper-encoder": ("whisper", 1),
}


class FirstOutput(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)[0]


def model_and_input(name: str, batch: int) -> tuple[Any, Tensor]:
    if name == "bert":
        bert = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)
        return FirstOutput(bert).eval(), torch.randint(30000, (batch, 128))
    if name == "dinov2":  # the small one
        config = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, patch_size=14)
        return FirstOutput(transformers.Dinov2Model(config)).eval(), torch.randn(batch, 3, 224, 224)
    if name == "whisper":  # the tiny one
        encoder = transformers.WhisperModel(transformers.WhisperConfig()).encoder
        return FirstOutput(encoder).eval(), torch.randn(batch, 80, 3000)
    model = FirstOutput(transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    model.train()(torch.randn(4, 3, 224, 224))  # which sets the statistics, so that nothing outgrows float16
    return model.eval(), torch.randn(batch, 3, 224, 224)


def export(model: Any, x: Tensor, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": ["x"], "output_names": ["y"]}
        torch.onnx.export(model, (x[:1],), path, dynamic_axes={"x": {0: "batch"}}, dynamo=False, **names)


def graphed(model: Any, x: Tensor) -> Callable[[], Tensor]:
    x = x.half() if x.is_floating_point() else x
    x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
    for _ in range(3):
        model(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = model(x)

    def call(held: object = (model, x)) -> Tensor:
        graph.replay()
        torch.cuda.synchronize()
        return y

    return call


def milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(10):
        call()
    return 100 * (time.perf_counter() - start)


def measure(title: str, path: Path, with_inductor: bool) -> None:
    model, x = model_and_input(*CASES[title])
    export(model, x, path)
    model, x = model.cuda(), x.cuda()
    compiled, half = bl.compile_model(path, "cuda", dtype="float16"), copy.deepcopy(model).half()
    half = half.to(memory_format=torch.channels_last)
    calls = {"bitlathe": lambda: compiled.run({"x": x})["y"], "PyTorch": graphed(half, x)}
    if with_inductor:
        calls["torch.compile"] = graphed(torch.compile(half), x)
    expected = model(x)
    errors = {name: float((call() - expected).norm() / expected.norm()) for name, call in calls.items()}
    if not errors["bitlathe"] < 3 * errors["PyTorch"]:
        raise ArithmeticError(f"the relative errors of {title} are {errors}")
    rounds = [{name: milliseconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(each[name] for each in rounds) for name in calls}
    for name, own in times.items():
        print(f"| {title} | {name} | {own:.3f} | {own / times['bitlathe']:.2f} | {errors[name]:.0e} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--no-inductor", action="store_true", help="leave out torch.compile, which takes minutes")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    print("| Model | Runner | ms | Times ours | Error |\n" + "|---" * 5 + "|")
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        for title in options.models:
            measure(title, Path(folder, f"{title}.onnx"), not options.no_inductor)


if __name__ == "__main__":
    main()
