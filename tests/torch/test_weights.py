"""Weights are packed as constants, and still follow the model."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import hidet
from tests.torch.compiling import compiled, same

X = torch.linspace(-1, 1, 2 * 3 * 36).reshape(2, 3, 6, 6)


def network():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(128, 4))
    model[1].running_mean.normal_()
    return model.eval()


def test_weights_and_buffers_are_folded_and_packed(regions):
    model = network()
    same(compiled(model)(X), model(X))
    (region,) = regions
    assert len(region.build.inputs) == 1
    assert len(region.build.parameters) == 8
    assert not any(word in kernel.name for kernel in region.build.kernels for word in ("pack", "sqrt"))


def test_instances_share_a_build_and_keep_their_own_weights(regions, bindings):
    models = network(), network()
    runs = [compiled(model) for model in models]
    for _ in range(2):
        for run, model in zip(runs, models, strict=True):
            same(run(X), model(X))
    assert (len(regions), len(bindings)) == (1, 2)


def _swap_data(model):
    for _ in range(2):  # the second may land where the original was
        model[3].weight.data = torch.randn(4, 128)


UPDATES = {
    "load_state_dict": lambda model: model.load_state_dict(network().state_dict()),
    "assigned state": lambda model: model.load_state_dict(network().state_dict(), assign=True),
    "in place": lambda model: model[0].weight.mul_(2),
    "one element of a buffer": lambda model: model[1].running_var[3].fill_(9),
    "new data": _swap_data,
}


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_prepares_again_and_compiles_nothing(update, regions, bindings):
    model = network()
    run = compiled(model)
    before = run(X)
    UPDATES[update](model)
    for _ in range(2):
        same(run(X), model(X))
    assert not torch.allclose(before, model(X))
    assert (len(regions), len(bindings)) == (1, 2)


def test_another_parameter_on_the_same_memory_counts_its_own_updates():
    model, x = nn.Linear(3, 3), torch.randn(2, 3)
    run = compiled(model)
    for _ in range(2):
        model.weight = nn.Parameter(model.weight.data)
        model.weight.mul_(2)
        same(run(x), model(x))


@pytest.mark.parametrize("inference_mode", [False, True])
def test_refresh_shows_an_update_that_torch_does_not_count(inference_mode, regions):
    with torch.inference_mode(inference_mode), torch.no_grad():
        model = network()
        run = compiled(model)
        before = run(X)
        model[3].weight.data.mul_(3)
        same(run(X), before)
        hidet.torch.refresh()
        same(run(X), model(X))
    assert len(regions) == 1


@pytest.mark.parametrize("inference_mode", [False, True])
def test_a_buffer_that_only_some_calls_write(inference_mode):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(3))

        def forward(self, x, adding):
            return self.total.add_(x) * 1 if adding else self.total * x

    with torch.inference_mode(inference_mode), torch.no_grad():
        run, twin, x = compiled(Total()), Total(), torch.randn(3)
        for adding in False, True, False:
            same(run(x, adding), twin(x, adding))


def test_packed_weights_are_freed_with_their_model(regions):
    first, second = network(), network()
    compiled(first)(X)
    run = torch.compile(lambda model, x: model(x), backend="hidet")
    run(first, X), run(second, X)
    bindings = regions[-1].weights._bindings
    packed = [weakref.ref(binding.run.__self__) for binding in bindings.values()]
    del second
    gc.collect()
    assert [reference() is None for reference in packed] == [False, True]


class TestStealing:
    def test_torchs_copy_is_freed_and_the_answers_stay(self, regions):
        models = network(), network()
        expected = [model(X) for model in models]
        storage = weakref.ref(models[0][3].weight.untyped_storage())
        runs = [compiled(model, steal_weights=True) for model in models]
        for _ in range(2):
            same([run(X) for run in runs], expected)
            hidet.torch.refresh()
        gc.collect()
        assert storage() is None
        assert models[0][3].weight.shape == (4, 128)
        assert len(regions) == 2

    @pytest.mark.parametrize(
        "use",
        [
            lambda model: model(X),
            lambda model: model.state_dict(),
            lambda model: model.load_state_dict(network().state_dict()),
            lambda model: model[3].weight.data,
            lambda model: model[1].running_mean + 1,
            copy.deepcopy,
            lambda model: torch.compile(model, backend="hidet")(X[:1]),
        ],
    )
    def test_whatever_needs_it_raises(self, use):
        model = network()
        compiled(model, steal_weights=True)(X)
        with pytest.raises(Exception, match="steal_weights has freed"):
            use(model)

    def test_a_subclass_of_parameter(self):
        class Tagged(nn.Parameter):
            pass

        model, x = nn.Linear(3, 3), torch.randn(2, 3)
        model.weight = Tagged(model.weight.data)
        expected = model(x)
        same(compiled(model, steal_weights=True)(x), expected)
        with pytest.raises(hidet.HidetError, match="steal_weights has freed"):
            model.weight.sum()

    def test_a_weight_that_torch_still_reads_is_left(self):
        model = nn.Linear(3, 3)

        def fn(x):
            return model(x) + model.bias.lgamma()

        x, run = torch.randn(2, 3), compiled(fn, steal_weights=True, strict=False)
        expected = fn(x)
        with pytest.warns(hidet.torch.FallbackWarning):
            same(run(x), expected)
        assert model.bias.sum().isfinite()
        assert "freed" in repr(model.weight)
        model.bias.add_(1)
        with pytest.raises(hidet.HidetError, match="steal_weights has freed"):
            run(x)
