"""Stands in for Clang: makes a library for the host of a kernel's HIP source, and writes its path as the code object.

compile.py FOLDER [Clang's options] SOURCE -o OUTPUT
"""

import hashlib
import re
import subprocess
import sys
from pathlib import Path

if sys.argv[-1] == "--version":
    print("the stand-in in", sys.argv[1])
    sys.exit()
text = Path(sys.argv[-3]).read_text().replace("__attribute__((shared,", "static __attribute__((")
text = text.replace('__asm__("" : "+s"(m), "+v"(o));', "")
text += "void run_kernel() { host::call(parts::" + re.search(r"\)\)\) void (\w+)\(\n", text)[1] + "); }\n"
wave = 32 if "--offload-arch=gfx1100" in sys.argv else 64
library = Path(sys.argv[1], hashlib.sha256(f"{wave}{text}".encode()).hexdigest())
words = ["clang-19", "-xc++", "-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-DWAVE={wave}"]
words += [
    "-Damdgpu_flat_work_group_size(...)=used",
    "-include",
    Path(__file__).with_name("builtins.hpp"),
    "-",
    "-o",
    library,
    "-lm",
]
subprocess.run(words, input=text, text=True, check=True)
Path(sys.argv[-1]).write_text(f"{library}\0")
