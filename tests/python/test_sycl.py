"""SYCL, by a real compiler and on whatever device that picks."""

import os
import subprocess

import pytest
from conftest import ROOT, again, command, needs_programs

COMPILER = os.environ.get("BITLATHE_SYCL", "icpx")
pytestmark = needs_programs(COMPILER)


@pytest.mark.parametrize("tests", ["may_be_x", "flash_attention"])
def test_a_sample_of_the_table(tests):
    again("sycl", tests)


def test_the_launcher_in_a_program_of_one_s_own(tmp_path):
    command(
        "compile",
        ROOT / "examples/custom_instruction.py",
        "--target",
        "sycl",
        "-Ddistances.aligned=False",
        "-o",
        tmp_path / "hamming.hpp",
    )
    words = [
        COMPILER,
        "-fsycl",
        "-fno-fast-math",
        "-I",
        tmp_path,
        ROOT / "examples/sycl/main.cpp",
        "-o",
        tmp_path / "main",
    ]
    (tmp_path / "other.cpp").write_text('#include "hamming.hpp"\n#include "hamming.hpp"\n')
    subprocess.run([*words, tmp_path / "other.cpp"], check=True)
    libraries = os.path.dirname(subprocess.check_output([COMPILER, "-print-file-name=libsycl.so"], text=True))
    printed = subprocess.check_output([tmp_path / "main"], text=True, env=os.environ | {"LD_LIBRARY_PATH": libraries})
    assert printed.startswith("0 4 8\nrefused: ") and "distances.shape == (count,)" in printed
