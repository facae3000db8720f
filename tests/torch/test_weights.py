"""By default a call reads torch's own weights, so it follows every way to change them."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune, vector_to_parameters
from torch.optim import swa_utils

from hidet.torch import from_torch, refresh
from hidet_core import HidetValueError
from tests.torch.compiling import compiled, same

randn = torch.randn
X = torch.linspace(-1, 1, 4 * 2 * 25).reshape(4, 2, 5, 5)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)
        self.hidden, self.head = nn.Linear(36, 36), nn.Linear(36, 36)
        self.gain, self.offset, self.plain = nn.Parameter(randn(())), nn.Buffer(randn(36), persistent=False), randn(2)
        self.norm.running_mean.normal_()
        self.eval()

    def forward(self, x):
        y = self.norm(self.conv(x)).flatten(1)
        return self.head(self.hidden(y).tanh()) * self.gain + self.offset + self.plain.sum()


def optimizer_step(kind, **options):
    def change(model):
        for weight in model.parameters():
            weight.grad = torch.ones_like(weight)
        kind(model.parameters(), lr=0.1, **options).step()

    return change


def training_pass(model):
    model.train()(3 * randn(X.shape) + 2)
    model.eval()


def moving_average(model):
    average = swa_utils.get_ema_multi_avg_fn(0.5)
    average([weight.data for weight in model.parameters()], list(Network().parameters()), None)


def new_data_twice(model):
    for _ in range(2):  # the second may land where the original was
        model.head.weight.data = randn(36, 36)


def channels_last(model):
    model.to(memory_format=torch.channels_last).conv.weight.data.mul_(2)


CHANGES = {
    "mul_": lambda m: m.conv.weight.mul_(2),
    "copy_": lambda m: m.head.weight.copy_(randn(36, 36)),
    "an element": lambda m: m.norm.running_var[3].fill_(9),
    "out=": lambda m: torch.add(m.head.bias, 1, out=m.head.bias),
    "a scalar": lambda m: m.gain.add_(1),
    "foreach": lambda m: torch._foreach_mul_(list(m.parameters()), 1.5),
    "init": lambda m: nn.init.orthogonal_(m.hidden.weight),
    "reset_parameters": lambda m: m.conv.reset_parameters(),
    "detach": lambda m: m.hidden.weight.detach().neg_(),
    "state_dict's tensors": lambda m: m.state_dict()["head.bias"].add_(1),
    "data.copy_": lambda m: m.hidden.weight.data.copy_(randn(36, 36)),
    "data row": lambda m: m.head.weight.data.__setitem__(2, 0),
    "LoRA merge": lambda m: m.hidden.weight.data.addmm_(randn(36, 2), randn(2, 36)),
    "moving average": moving_average,
    "new data": new_data_twice,
    "transposed data": lambda m: setattr(m.head.weight, "data", m.head.weight.data.T),
    "strided data": lambda m: setattr(m.head.weight, "data", randn(36, 72)[:, ::2]),
    "NumPy": lambda m: m.conv.weight.detach().numpy().__imul__(2),
    "DLPack": lambda m: torch.from_dlpack(m.head.bias.detach()).add_(1),
    "storage": lambda m: m.head.bias.untyped_storage().fill_(0),
    "set_": lambda m: m.head.weight.set_(randn(36, 36)),
    "swap_tensors": lambda m: torch.utils.swap_tensors(m.head.weight, nn.Parameter(randn(36, 36))),
    "vector_to_parameters": lambda m: vector_to_parameters(randn(3000) / 4, m.parameters()),
    "SGD": optimizer_step(torch.optim.SGD),
    "foreach Adam": optimizer_step(torch.optim.Adam, foreach=True),
    "fused SGD": optimizer_step(torch.optim.SGD, fused=True),
    "fused AdamW": optimizer_step(torch.optim.AdamW, fused=True),
    "fused Adagrad": optimizer_step(torch.optim.Adagrad, fused=True),
    "load_state_dict": lambda m: m.load_state_dict(Network().state_dict()),
    "assign=True": lambda m: m.load_state_dict(Network().state_dict(), assign=True),
    "new parameter": lambda m: setattr(m.head, "weight", nn.Parameter(randn(36, 36))),
    "new layer": lambda m: setattr(m, "head", nn.Linear(36, 36).eval()),
    "tied weights": lambda m: setattr(m.head, "weight", m.hidden.weight),
    "new buffer": lambda m: setattr(m, "offset", randn(36)),
    "plain attribute": lambda m: m.plain.add_(1),
    "new plain attribute": lambda m: setattr(m, "plain", randn(2)),
    "training pass": training_pass,
    "update_bn": lambda m: swa_utils.update_bn([3 * randn(X.shape)], m),
    "reset_running_stats": lambda m: m.norm.reset_running_stats(),
    "through half": lambda m: m.bfloat16().float(),
    "channels last": channels_last,
}


def assert_followed(change, model, run):
    before = run(X)
    change(model)
    same(run(X), model(X), atol=1e-5, rtol=1e-4)
    assert not torch.allclose(before, model(X), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed(name):
    model = Network()
    run = compiled(model)
    run(X)
    gc.collect()  # swap_tensors refuses a tensor that the remains of a trace refer to
    assert_followed(CHANGES[name], model, run)


def test_an_interpreter_follows_them_too():
    model = Network()
    interpreter = from_torch(model)
    for name in "mul_", "a scalar", "NumPy", "new data", "assign=True", "new plain attribute", "tied weights":
        assert_followed(CHANGES[name], model, lambda x: interpreter(x).torch())
    same(interpreter.state_dict()["gain"].torch(), model.gain)


def test_an_interpreter_follows_tensors_in_lists_and_dicts():
    class Loose(nn.Module):
        def __init__(self):
            super().__init__()
            self.factors, self.named, self.offset = [randn(3, 3)] * 2, {"last": (randn(3, 3).t(),)}, randn(3)

        def forward(self, x):
            return x @ self.factors[0] @ self.factors[1] @ self.named["last"][0] + self.offset * torch.tensor([2.0])

    model, x = Loose(), randn(2, 3)
    run = from_torch(model)
    for change in (
        lambda: None,
        lambda: model.named["last"][0].neg_(),
        lambda: model.factors.__setitem__(1, randn(3, 3)),
        lambda: model.factors.reverse(),
        lambda: setattr(model, "offset", randn(3)),
    ):
        change()
        same(run(x).torch(), model(x), atol=1e-5, rtol=1e-4)


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model = Network()
        for name in "load_state_dict", "training pass":
            assert_followed(CHANGES[name], model, compiled(model))


def test_what_a_parametrization_or_a_mask_is_made_from():
    model = Network()
    parametrizations.weight_norm(model.hidden)
    prune.random_unstructured(model.head, "weight", 0.5)
    run = compiled(model)
    assert_followed(lambda m: m.hidden.parametrizations.weight.original0.data.mul_(2), model, run)
    assert_followed(lambda m: m.head.weight_mask.data.fill_(1), model, run)


def test_a_weight_at_a_static_address():
    """Dynamo guards such a tensor's identity, and makes it an attribute of the graph."""
    model = Network()
    torch._dynamo.mark_static_address(model.head.weight, guard=True)
    for name in "data row", "new data", "transposed data":
        assert_followed(CHANGES[name], model, compiled(model))


def test_instances_share_a_build_that_keeps_no_weights(regions):
    models = Network(), Network()
    for model in *models, *models:
        same(compiled(model)(X), model(X))
    (region,) = regions
    assert not region.build.parameters
    assert sum(weight.nbytes for weight in region.build.weights) < 64
    assert [kernel.name for kernel in region.build.kernels if "rsqrt" in kernel.name and "conv" in kernel.name] == []


@pytest.mark.parametrize("freezing", [False, True])
@pytest.mark.parametrize("writes", [False, True])
def test_a_compiled_graph_does_not_keep_the_model_alive(writes, freezing):
    run, model = compiled(lambda model, x: model(x.neg_() if writes else x), freezing=freezing, strict=False), Network()
    run(model, X.clone())
    storage = weakref.ref(model.head.weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None


def test_a_16_bit_precision_follows_them_too():
    model = Network()
    run, eager = compiled(model, precision="bfloat16"), copy.deepcopy(model)
    run(X)
    for each in model, eager:
        each.head.bias.data.add_(5)
        each.head.weight.data.neg_()
    same(run(X), eager(X), atol=5e-2, rtol=0)


@pytest.mark.parametrize("freezing", [False, True])
def test_weights_at_odd_addresses(freezing):
    """That is where a safetensors file with an unpadded header maps them."""
    model = Network()
    expected = model(X)
    for weight in *model.parameters(), *model.buffers():
        moved = torch.frombuffer(bytearray(weight.nbytes + 3), dtype=weight.dtype, offset=3)
        weight.data = moved.view(weight.shape).copy_(weight)
    assert model.head.weight.data_ptr() % 4
    same(compiled(model, freezing=freezing)(X), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("freezing", [False, True])
def test_a_weight_whose_storage_was_freed_is_refused_until_it_is_filled_again(freezing):
    model = Network()
    run, weight = compiled(model, freezing=freezing), model.head.weight
    run(X)
    weight.untyped_storage().resize_(0)
    refresh()
    with pytest.raises(HidetValueError, match="its storage has been freed"):
        run(X)
    weight.untyped_storage().resize_(weight.nbytes)
    weight.data.normal_()
    same(run(X), model(X), atol=1e-5, rtol=1e-4)
