"""The `python` blocks of the pages for users, on small models in place of the reader's own."""

import re

import numpy as np
import onnx
import pytest
import torch

import hidet
from tests.support.marks import sampled
from tests.support.onnx_models import make_model, randn, run_reference
from tests.support.processes import ROOT

QUICK = ["onnx", "deployment", "precision", "configuration", "graphs"]


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(9, 4)

    def forward(self, input_ids, use_cache=False):
        return {"logits": self.embedding(input_ids).relu()}


def run_blocks(path, **given):
    """Each block starts from the same names. It gives the `outputs` of those that have some."""
    blocks = re.findall(r"^```python\n(.*?)^```", path.read_text(), re.MULTILINE | re.DOTALL)
    scopes = {block: {"hidet": hidet, "torch": torch, **given} for block in blocks if "task=MyTask" not in block}
    assert scopes
    for block, scope in scopes.items():
        with hidet.option.context():
            exec(block, scope)
        hidet.torch.dynamo_config.reset()
    return [scope["outputs"] for scope in scopes.values() if "outputs" in scope]


@pytest.mark.parametrize("page", sampled([*QUICK, "tuning", "../README"], *QUICK))
def test_on_an_onnx_model(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    body = "_h = Gather(table, input_ids) y = MatMul(_h, w)"
    onnx.save(
        model := make_model("int64[batch,sequence] input_ids", body, table=randn(9, 32), w=randn(32, 8)), "model.onnx"
    )
    hidet.compile("model.onnx").save("model.hidet")
    ids = np.array([[1, 8, 0]])
    for outputs in run_blocks(ROOT / f"docs/{page}.md", ids=ids, model=Tagger()):
        np.testing.assert_allclose(outputs["y"], run_reference(model, {"input_ids": ids})["y"], atol=1e-4)


def test_on_a_torch_module():
    ids, model = torch.tensor([[1, 8, 0], [2, 3, 4]]), Tagger()
    (outputs,) = run_blocks(ROOT / "docs/torch.md", ids=ids, inputs=ids, model=model)
    torch.testing.assert_close(outputs, model(ids))


def test_every_link_between_pages_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name} links to {file}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            anchors = ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)]
            assert anchor in anchors, f"{page.name} links to {file}#{anchor}"
