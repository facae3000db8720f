"""Run the examples of the manual's pages."""

import re
import runpy
import shlex
import tempfile
from pathlib import Path

import numpy as np
import onnx

import hidet
from tests.support.onnx_models import make_model, randn, run_reference
from tests.support.processes import ROOT


def blocks_of(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    return [block for block in blocks if "task=MyTask" not in block]


def commands_of(page):
    """The arguments of each line that runs `hidet`, in the page's `sh` blocks."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / f"docs/{page}.md").read_text(), re.MULTILINE | re.DOTALL)
    lines = re.findall(r"^hidet (.*)", "".join(blocks), re.MULTILINE)
    assert lines
    return [shlex.split(line, comments=True) for line in lines]


def run_blocks(page, **given):
    """Each block starts from the same names. It gives the names that each ends with."""
    scopes = []
    for block in blocks_of(page):
        with tempfile.TemporaryDirectory() as folder, hidet.option.context():
            (script := Path(folder, "block.py")).write_text(block)  # the kernel language reads a function's source
            scopes.append(runpy.run_path(str(script), {"hidet": hidet, **given}))
        hidet.torch.dynamo_config.reset()
    return scopes


def write_model():
    """The pages' "model.onnx", in the working directory. It gives some `input_ids`, and the `y` that they lead to."""
    body = "_h = Gather(table, input_ids) y = MatMul(_h, w)"
    model = make_model("int64[batch,sequence] input_ids", body, table=randn(9, 32), w=randn(32, 8))
    onnx.save(model, "model.onnx")
    ids = np.array([[1, 8, 0]])
    return ids, run_reference(model, {"input_ids": ids})["y"]
