"""The `py` blocks of a page, which assert what they show, run in order as one program."""

import re

import pytest

from tests.support.processes import ROOT, Sandbox


@pytest.mark.parametrize("page", ["control-flow.md", "graphs.md", "kernels.md", "runtime.md"])
def test_a_pages_examples_run(tmp_path, page):
    blocks = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.MULTILINE | re.DOTALL)
    assert blocks and all("assert " in block for block in blocks)
    (tmp_path / "examples.py").write_text("\n".join(blocks))
    Sandbox(tmp_path).run("examples.py")
