"""Writes, views, strides, and what is never copied."""

import pytest
import torch
from torch import nn

import hidet
from hidet.torch import FallbackWarning
from hidet_core import CompiledGraph, HidetValueError
from tests.torch.compiling import check, compiled, same

randn = torch.randn


def test_a_copy_keeps_its_values_when_its_source_is_overwritten():
    def fn(log, state, other):
        log[2] = state
        before = state.clone()
        state.copy_(other.flip(0))
        other.copy_(before)
        return before, log.sum(0) * state

    check(fn, lambda: (randn(3, 4), randn(4), randn(4)))


def test_a_write_reaches_the_input_through_idle_dropout():
    model = nn.Sequential(nn.Dropout(0.5), nn.Hardtanh(inplace=True), nn.Linear(5, 3)).eval()
    _, (x,) = check(model, lambda: (3 * randn(2, 5),))
    assert x.abs().max() == 1


def test_a_write_reaches_the_input_through_the_native_dropout():
    check(lambda x: torch.dropout(x, 0.5, False).neg_() + torch.dropout(x, 0.5, train=False), lambda: (randn(3),))


def test_a_write_is_seen_through_an_argument_that_overlaps():
    def fn(left, right):
        earlier = right * 1
        left.mul_(-2)
        return earlier, right.cumsum(0)

    check(fn, lambda: ((rows := randn(6, 2))[:4], rows[2:]))


def test_an_overlap_that_the_trace_did_not_see_runs_in_torch_or_is_refused():
    def fn(left, right):
        left.add_(1)
        return right * 2

    strict, lenient, rows = compiled(fn), compiled(fn, strict=False), torch.zeros(6, 4)
    for run in strict, lenient:
        run(randn(3, 4)[:, :2], randn(3, 4)[:, :2])
    assert not strict(rows[:3, :2], rows[3:, :2]).any()
    with pytest.raises(HidetValueError, match="overlaps another"):
        strict(rows[:3, :2], rows[1:4, :2])
    assert rows.sum() == 6
    with pytest.warns(FallbackWarning, match="overlaps another"):
        assert lenient(rows[:3, :2], rows[1:4, :2])[:, 0].tolist() == [4, 4, 0]


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda x: torch.from_numpy(x.detach().numpy())])
@pytest.mark.parametrize("kind", [nn.Buffer, nn.Parameter])
def test_a_write_to_an_argument_is_seen_through_a_weight(kind, alias):
    module = nn.Module()
    module.state = kind(torch.zeros(4))
    run = compiled(lambda x: (x.add_(1), module.state * 2)[1], strict=False)
    assert not run(torch.zeros(4)).any()
    with pytest.warns(FallbackWarning, match="overlaps another"):
        assert run(alias(module.state)).tolist() == [2] * 4


def test_torch_owns_the_outputs():
    x, built = torch.zeros(2), hidet.compile(nn.Sigmoid(), (torch.zeros(2),))
    for y in compiled(torch.sigmoid)(x), *built.run_async([x], output_to_torch_tensor=True):
        assert y.resize_(1000)[:2].tolist() == [0.5, 0.5]


def test_an_input_with_its_negative_bit_set():
    check(lambda x: x + 1, lambda: (torch._neg_view(randn(3)),))


def test_writes_to_strided_arguments():
    def fn(stepped, transposed):
        stepped.add_(transposed.T)
        transposed.exp_()
        return stepped[1], transposed + 1

    (row, _), (stepped, _) = check(fn, lambda: (randn(6, 5)[::2, 1:], randn(3, 4).T))
    assert row.data_ptr() == stepped[1].data_ptr()


def test_outputs_share_memory_as_in_eager():
    def fn(x):
        y = x.sin()
        return y, y.view(6, 2), y[1:, ::2], y, x, x[2], x.sin(), y.clone(), torch.ones(2)

    outputs, (x,) = check(fn, lambda: (randn(3, 4),))
    expected = fn(x)

    def sharing(tensors):
        addresses = [tensor.untyped_storage().data_ptr() for tensor in (x, *tensors)]
        return [addresses.index(address) for address in addresses], [tensor.stride() for tensor in tensors]

    assert sharing(outputs) == sharing(expected)


def test_strided_inputs_are_read_by_stride_and_outputs_keep_their_layout():
    def fn(image, stepped, spread):
        mixed = image * stepped + spread
        return mixed, mixed.flatten(1), stepped @ stepped.T, mixed.as_strided((2, 3), (7, 2), 5)

    def make():
        image = randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
        return image, randn(10, 13)[::2, 1::3].T, randn(3, 1, 1).expand(3, 4, 5)

    outputs, arguments = check(fn, make)
    assert outputs[0].stride() == fn(*arguments)[0].stride()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_neither_inputs_nor_outputs_are_copied(monkeypatch, layout):
    seen, run = [], CompiledGraph.run_into

    def watched(self, addresses, shapes, allocate):
        seen.extend(addresses)
        run(self, addresses, shapes, lambda *output: seen.append(allocate(*output)) or seen[-1])

    monkeypatch.setattr(CompiledGraph, "run_into", watched)
    x = randn(2, 3, 4, 5).to(memory_format=layout)
    y = compiled(torch.relu)(x)
    assert seen == [x.data_ptr(), y.data_ptr()]
    same(y, x.relu(), check_stride=True)


def test_a_buffer_is_updated_in_place_by_the_build(regions):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.keys, self.scale = nn.Buffer(torch.zeros(2, 8, 4)), nn.Parameter(randn(4))

        def forward(self, at, key):
            self.keys.index_copy_(1, at, key * self.scale)
            return self.keys.sum(1)

    model, eager = Cache(), Cache()
    eager.load_state_dict(model.state_dict())
    run, address, version = compiled(model), model.keys.data_ptr(), model.keys._version
    for step in range(3):
        arguments = torch.tensor([step]), randn(2, 1, 4)
        same(run(*arguments), eager(*arguments))
    same(model.keys, eager.keys)
    assert model.keys.data_ptr() == address
    assert model.keys._version > version
    (region,) = regions
    assert region.record["donated"]
    assert "copy" not in [kernel.name for kernel in region.build.kernels]
