import numpy as np

from tests.support.manual import run_blocks, write_model


def test_the_examples_of_the_cuda_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids, expected = write_model()
    model, kernel = run_blocks("cuda", ids=ids)
    np.testing.assert_allclose(model["outputs"]["y"], expected, atol=1e-4)
    np.testing.assert_allclose(model["y"].cpu().numpy(), expected, atol=1e-4)
    assert kernel["y"].device.kind == "cuda"  # it asserts its own values
