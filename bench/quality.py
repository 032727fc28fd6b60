"""KL divergence from the float model, of `bitlathe quantize` and of ggml's types with an importance matrix.

    python bench/quality.py HuggingFaceTB/SmolLM2-135M-Instruct --text FILE --ggml FOLDER --json quality.json

Each of ggml's rows is met by ours at the same bits. Both are decoded into the same model of transformers, in float32.
ggml's importance matrix comes from Python's manual. Other options go to `bitlathe quantize`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import bitlathe as bl
import cpu_ggml
import gguf
import numpy as np
import torch
import transformers
from cpu_tables import print_head, print_row

WINDOW = 512
EMBEDDING = "model.embed_tokens"
# The type of the layers' matrices, and that of the embedding unless it stays in floats.
RECIPES = ["IQ2_S", "Q2_K", "IQ3_S", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "IQ2_S+Q4_K", "IQ3_S+Q5_K", "IQ4_XS+Q5_K"]

Matrices = dict[str, Any]  # by their modules' names


class Judge:
    def __init__(self, path: str, text: str, windows: int, device: str) -> None:
        self.tokenizer, self.device = bl.Tokenizer(path), device
        self.model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).to(device)
        self.floats = {name: each.clone() for name, each in self.model.named_parameters() if each.ndim == 2}
        self.windows = self.windows_of(text, windows)
        self.wanted = [self.predictions(window) for window in self.windows]

    def windows_of(self, text: str, count: int) -> Any:
        """Spread evenly."""
        ids = torch.tensor(self.tokenizer.encode(text, add_special=False), device=self.device)
        every = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
        return every[torch.linspace(0, len(every) - 1, count).long()]

    def predictions(self, window: Any) -> Any:
        return self.model(window[None]).logits[0].log_softmax(-1)

    def importances(self, text: str) -> Matrices:
        """Of each column, as llama-imatrix has them. A tied embedding gets the head's."""
        sums: Matrices = {}

        def hook_for(name: str) -> Any:
            return lambda _, x: sums.update({name: sums.get(name, 0) + x[0].square().sum((0, 1)).cpu()})

        linears = [(name, each) for name, each in self.model.named_modules() if isinstance(each, torch.nn.Linear)]
        hooks = [module.register_forward_pre_hook(hook_for(name)) for name, module in linears]
        for window in self.windows_of(text, 32):
            self.predictions(window)
        for hook in hooks:
            hook.remove()
        return sums | {EMBEDDING: sums["lm_head"]}

    def divergence(self, matrices: Matrices) -> float:
        for name, floats in self.floats.items():
            self.model.get_parameter(name).copy_(matrices.get(name.removesuffix(".weight"), floats))
        pairs = zip(self.wanted, map(self.predictions, self.windows), strict=True)
        return float(np.mean([float((wanted.exp() * (wanted - given)).sum(-1).mean()) for wanted, given in pairs]))


def by_ggml(library: Any, matrix: Any, importance: Any, name: str) -> Any:
    """Four rows at a time, as a small model's width is no multiple of ggml's 256."""
    kind = gguf.GGMLQuantizationType[name]
    rows, weights = matrix.cpu().view(-1, 4 * matrix.shape[1]), importance.repeat(4)
    blocks = np.empty((len(rows), rows.shape[1] // 256 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    library.ggml_quantize_chunk(kind, rows.data_ptr(), blocks.ctypes.data, 0, *rows.shape, weights.data_ptr())
    return torch.from_numpy(gguf.dequantize(blocks, kind)).view(matrix.shape)


def types_in(recipe: str, judge: Judge) -> dict[str, str]:
    of_layers, _, of_embedding = recipe.partition("+")
    modules = [name.removesuffix(".weight") for name in judge.floats]
    return {name: kind for name in modules if (kind := of_layers if ".layers." in name else of_embedding)}


def bits_of(types: dict[str, str], judge: Judge) -> float:
    sizes = [gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1] / 32 for kind in types.values()]
    return float(np.average(sizes, weights=[judge.floats[f"{name}.weight"].numel() for name in types]))


def by_bitlathe(model: str, bits: float, with_embedding: bool, more: list[str]) -> Matrices:
    with tempfile.TemporaryDirectory() as folder:
        words = ["quantize", model, "-o", folder, f"--bits={bits}", *([] if with_embedding else ["--only=layers.*"])]
        subprocess.run([sys.executable, "-m", "bitlathe", *words, *more], check=True, stdout=subprocess.DEVNULL)
        weights = {name: each for name, each in bl.load(folder).items() if isinstance(each, bl.Weight)}
        return {name: torch.from_numpy(each.dequantize()) for name, each in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--ggml", type=Path, help="the folder of its libraries")
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens")
    parser.add_argument("--jobs", type=int, default=1, help="how many of our runs at once")
    parser.add_argument("--json", type=Path)
    options, more = parser.parse_known_args()
    torch.set_grad_enabled(False)
    library, device = cpu_ggml.load(options.ggml), "cuda" if torch.cuda.is_available() else "cpu"
    judge = Judge(options.model, options.text.read_text(), options.windows, device)
    importances = judge.importances("\n".join(topics.values()))
    types = {recipe: types_in(recipe, judge) for recipe in options.recipes}
    cases = {recipe: (bits_of(each, judge), EMBEDDING in each) for recipe, each in types.items()}
    rows = []
    print_head(options.model, "ggml's types", "Bits", "ggml", "bitlathe", "Ratio")
    with ThreadPoolExecutor(options.jobs) as runs, ThreadPoolExecutor() as threads:
        ours = {case: runs.submit(by_bitlathe, options.model, *case, more) for case in dict.fromkeys(cases.values())}
        for recipe, case in cases.items():
            theirs = {
                name: threads.submit(by_ggml, library, judge.floats[f"{name}.weight"], importances[name], kind)
                for name, kind in types[recipe].items()
            }
            peer = judge.divergence({name: each.result() for name, each in theirs.items()})
            own = judge.divergence(ours[case].result())
            rows.append({"recipe": recipe, "bits": case[0], "with_embedding": case[1], "ggml": peer, "bitlathe": own})
            print_row(recipe, f"{case[0]:.2f}", f"{peer:.4f}", f"{own:.4f}", f"{own / peer:.2f}")
    if options.json:
        options.json.write_text(json.dumps({"model": options.model, "rows": rows}))


if __name__ == "__main__":
    main()
