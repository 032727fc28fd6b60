"""Writes a signed bundle, and its manifest with its chunk, for the fuzzer to start from."""

import ctypes
import re
import subprocess
import sys
import tempfile
from pathlib import Path

folder = Path(sys.argv[1], "bundle_files")
folder.mkdir(exist_ok=True)
with tempfile.TemporaryDirectory() as keys:
    example = Path(__file__).parents[2] / "examples/linear.py"
    create, sign = ["create", example, "--target=cpu:scalar", "-o"], ["sign", "--key", f"{keys}/key"]
    for words in (["keygen", "-o", f"{keys}/key"], [*create, folder / "signed"], [*sign, folder / "signed"]):
        subprocess.run(["bitlathe", "bundle", *words], check=True)
whole, manifest = (folder / "signed").read_bytes(), ctypes.create_string_buffer(1 << 16)
end = 98 + int(whole[18:34], 16)
ctypes.CDLL("libzstd.so.1").ZSTD_decompress(manifest, len(manifest), whole[98:end], end - 98)
(folder / "parts").write_bytes(re.sub(rb'"digest":"\w+"', b'"digest":"@"', manifest.value) + b"\0" + whole[end:-96])
