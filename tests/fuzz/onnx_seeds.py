"""Writes the onnx package's small cases into FOLDER/models, for the fuzzer to start from.

Each input but the first becomes a constant, so that the fuzzer reaches shapes, axes and indices.
"""

import sys
from pathlib import Path

import numpy as np
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

(folder := Path(sys.argv[1], "models")).mkdir(parents=True, exist_ok=True)
for case in collect_testcases(None):
    graph = case.model.graph
    for port, value in zip(graph.input[1:], case.data_sets[0][0][1:], strict=False):
        if isinstance(value, np.ndarray):
            graph.initializer.append(numpy_helper.from_array(value, port.name))
    if case.model.ByteSize() < 2000:
        (folder / case.name).write_bytes(case.model.SerializeToString())
