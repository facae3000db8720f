import numpy as np
import pytest
import torch

import hidet
from hidet import nn

IMAGE = (2, 4, 7, 7)
CASES = {
    "linear": (lambda m: m.Linear(7, 3), IMAGE),
    "linear without bias": (lambda m: m.Linear(7, 3, bias=False), (7,)),
    "conv": (lambda m: m.Conv2d(4, 6, (3, 2), padding=1, stride=2, groups=2, bias=True, dilation=2), IMAGE),
    "conv without bias": (lambda m: m.Conv2d(4, 6, 3, bias=False), IMAGE),
    "batch norm": (lambda m: m.BatchNorm2d(4, 0.1), IMAGE),
    "plain batch norm": (lambda m: m.BatchNorm2d(4, affine=False), IMAGE),
    "layer norm": (lambda m: m.LayerNorm((7, 7), 0.1), IMAGE),
    "plain layer norm": (lambda m: m.LayerNorm(7, elementwise_affine=False), IMAGE),
    "embedding": (lambda m: m.Embedding(5, 3), None),
    "max pool": (lambda m: m.MaxPool2d(2, 2, 0, ceil_mode=True), IMAGE),
    "average pool": (lambda m: m.AvgPool2d(3, 2, 1), IMAGE),
    "adaptive pool": (lambda m: m.AdaptiveAvgPool2d((2, 3)), IMAGE),
    "network": (
        lambda m: m.Sequential(
            m.Conv2d(4, 4, 3, bias=True),
            m.BatchNorm2d(4),
            (m.Relu if m is nn else m.ReLU)(),
            m.Sequential(m.Linear(5, 2), (m.Gelu if m is nn else m.GELU)()),
        ),
        IMAGE,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_takes_torchs_weights_and_gives_its_results(name):
    make, shape = CASES[name]
    layer, reference = make(nn), make(torch.nn).eval()
    state = {key: value for key, value in reference.state_dict().items() if "num_batches" not in key}
    for value in state.values():
        value.copy_(torch.from_numpy(np.random.uniform(0.1, 1, value.shape)))
    assert list(layer.state_dict()) == list(state)
    layer.load_state_dict(state)
    x = hidet.randn(shape) if shape else hidet.asarray([[4, 0], [1, 1]])
    expected = reference(x.torch()).detach().numpy()
    np.testing.assert_allclose(layer(x).numpy(), expected, rtol=1e-5, atol=1e-5)
    if name == "network":
        compiled = hidet.compile(hidet.trace_from(layer(hidet.symbol(["batch", *shape[1:]]))))
        np.testing.assert_allclose(compiled(x).numpy(), expected, rtol=1e-5, atol=1e-5)


def test_a_sequence_by_name():
    model = nn.Sequential({"first": nn.Linear(2, 2, bias=False), "then": nn.Relu()}).to("float64")
    assert (len(model), model[0], list(model.state_dict())) == (2, model.first, ["first.weight"])
    assert model(hidet.ones([2], "float64")).dtype is hidet.float64
    assert len(nn.Sequential([nn.Relu(), nn.Relu()])) == 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.Linear(0, 2), "in_features must be at least 1"),
        (lambda: nn.Conv2d(4, 6, 3, groups=4), "groups must divide"),
        (lambda: nn.Conv2d(4, 6, (3, 3, 3)), "one size or two"),
        (lambda: nn.LayerNorm(3, elementwise_affine=False)(hidet.ones([2, 4])), r"ends in \[3\]"),
        (lambda: nn.BatchNorm2d(3)(hidet.ones([3, 3])), "rank 4"),
        (lambda: nn.Sequential(nn.Relu(), 3), "the layer 1"),
        (lambda: nn.Sequential({"forward": nn.Relu()}), "cannot be named 'forward'"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(hidet.HidetError, match=message):
        mistake()
