import re
import subprocess
import sys

import pytest
from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem}-{i}": code
    for page in PAGES
    for i, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}
EXAMPLES["tutorial"] = "\n".join(EXAMPLES.pop(name) for name in list(EXAMPLES) if name.startswith("tutorial"))


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_docs_code_runs(name, tmp_path):
    for model in re.findall(r'(?:bl\.LLM|from_pretrained)\("([\w-]+/[\w.-]+)"', EXAMPLES[name]):
        try:
            pytest.importorskip("huggingface_hub").hf_hub_download(model, "model.safetensors")
        except OSError as error:
            pytest.skip(f"{model} cannot be downloaded: {error}")
    (tmp_path / "example.py").write_text(EXAMPLES[name])
    subprocess.run([sys.executable, tmp_path / "example.py"], check=True)
