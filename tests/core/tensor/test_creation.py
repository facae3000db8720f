"""Making tensors, and exchanging them with NumPy and torch."""

import ctypes
import gc

import numpy as np
import pytest
import torch

import hidet
from hidet import empty, full, randn
from hidet_core import HidetTypeError, HidetValueError, UnsupportedError
from hidet_core.ir import Symbol, bfloat16, float16, float32, int32
from hidet_core.ir.dtypes import ALL
from hidet_core.tensor import dlpack
from hidet_core.tensor.creation import asarray, from_dlpack, from_numpy, from_torch, symbol
from hidet_core.tensor.device import Device, as_device


@pytest.mark.parametrize(
    ("given", "dtype", "shape"),
    [
        (1.5, "float32", ()),
        ([[1, 2.5]], "float32", (1, 2)),
        ([1, 2], "int64", (2,)),
        ([True], "bool", (1,)),
        ([], "float32", (0,)),
        (np.float64(1.5), "float64", ()),
        (np.zeros((2, 0)), "float64", (2, 0)),
        (np.ones(3, np.uint8), "uint8", (3,)),
        (torch.ones(2, dtype=torch.float64, requires_grad=True), "float64", (2,)),
    ],
    ids=repr,
)
def test_asarray(given, dtype, shape):
    x = asarray(given)
    assert (x.dtype.name, x.shape, x.is_symbolic()) == (dtype, shape, False)
    assert x.tolist() == (given.tolist() if hasattr(given, "tolist") else given)


def test_asarray_converts_without_passing_through_float32():
    assert asarray(0.1, dtype="float64").item() == 0.1
    assert asarray([1.9, -1.9], dtype=int32).tolist() == [1, -1]
    x = asarray([1.0])
    assert asarray(x) is x


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_fills_of_every_dtype(dtype):
    assert hidet.zeros([2], dtype).tolist() == [0, 0]
    assert hidet.ones([], dtype.name).item() == 1
    x = empty([2, 3], dtype)
    assert (x.dtype, x.size, x.nbytes, x.numpy().dtype) == (dtype, 6, 6 * dtype.nbytes, dtype.numpy)


def test_full_is_exact_on_large_integers():
    assert full([1], 2**63 - 1, "int64").item() == 2**63 - 1
    assert full([1], 2**64 - 1, "uint64").item() == 2**64 - 1


def test_randn():
    x = randn([200, 200], "float64", 3.0, 0.5).numpy()
    assert (x.mean(), x.std()) == pytest.approx((3.0, 0.5), abs=0.01)
    assert randn([]).signature() == "float32[]"


@pytest.mark.parametrize("name", ["empty_like", "symbol_like", "zeros_like", "ones_like", "randn_like"])
def test_like_takes_what_is_not_given(name):
    like, model = getattr(hidet, name), symbol([2, 3], float16)
    assert like(model).signature() == "float16[2, 3]"
    assert like(model, shape=[]).signature() == "float16[]"
    assert like(model, dtype="float64").signature() == "float64[2, 3]"
    assert like(model).is_symbolic() == (name == "symbol_like")


def test_full_like():
    assert hidet.full_like(asarray([1, 2]), 7).tolist() == [7, 7]


def test_symbols_take_names_and_expressions():
    n = Symbol("n")
    x = symbol(["n", n * 2 + n, 4])
    assert (x.shape, x.dtype, x.trace, x.op, x.storage, x.layout) == ((n, n * 3, 4), float32, None, None, None, None)
    assert (str(x.size), str(x.nbytes)) == ("n * n * 12", "n * n * 48")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: asarray([[1], [2, 3]]), HidetValueError, "cannot make a tensor"),
        (lambda: asarray("text"), HidetTypeError, "not supported"),
        (lambda: asarray([1j]), HidetTypeError, "complex128"),
        (lambda: empty(["n"]), HidetValueError, "symbolic shape"),
        (lambda: empty([-1]), HidetValueError, "negative size"),
        (lambda: empty([1], layout="column"), UnsupportedError, "row-major"),
        (lambda: empty([1], device="tpu"), HidetValueError, "no installed plugin has a back end"),
        (lambda: symbol([1], device="cuda:x"), HidetValueError, "is written like"),
        (lambda: full([1], 256, "uint8"), HidetValueError, "does not fit"),
        (lambda: randn([1], stddev=-1), HidetValueError, "stddev"),
        (lambda: hidet.zeros_like(np.ones(1)), HidetTypeError, "expected a Tensor"),
        (lambda: from_numpy([1]), HidetTypeError, "use asarray"),
        (lambda: from_dlpack([1]), HidetTypeError, "__dlpack__"),
        (lambda: from_torch(np.ones(1)), HidetTypeError, "torch tensor"),
        (lambda: from_torch(torch.ones(1, device="meta")), UnsupportedError, "DLPack"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_devices():
    assert as_device("cuda:1") == Device("cuda", 1)
    assert as_device("cpu:0") == as_device("cpu") == empty([1]).device
    assert str(symbol([1], device="cuda:1").device) == "cuda:1"


@pytest.mark.parametrize("convert", [from_numpy, from_dlpack, asarray])
def test_arrays_are_shared(convert):
    array = np.zeros((2, 3), np.float32)
    x = convert(array)
    array[1, 2] = 5
    assert x.tolist()[1][2] == 5
    assert all(np.shares_memory(array, view) for view in (x.numpy(), np.asarray(x), np.from_dlpack(x)))
    assert not np.shares_memory(array, x.copy().numpy())


def test_awkward_arrays_are_copied_by_asarray_and_refused_by_the_rest():
    base = np.arange(12, dtype=np.int32).reshape(3, 4)
    misaligned = np.frombuffer(b"\0" + base.tobytes(), np.int32, offset=1)
    for array in (base.T, base[::-1, ::2], np.broadcast_to(base[0], (2, 4)), base.astype(">i4"), misaligned):
        for share in from_numpy, from_dlpack:
            with pytest.raises(UnsupportedError, match="to be shared, and this one is"):
                share(array)
        x = asarray(array)
        assert (x.tolist(), x.dtype) == (array.tolist(), int32)
        assert x.numpy().flags.c_contiguous
        assert x.storage.address % 4 == 0


@pytest.mark.parametrize("shape", [(2, 3), ()], ids=str)
@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_torch_round_trip_shares_memory(dtype, shape):
    original = torch.ones(shape, dtype=getattr(torch, dtype.name))
    for convert in (from_torch, asarray, from_dlpack):
        x = convert(original)
        assert (x.dtype, x.shape, x.storage.address) == (dtype, shape, original.data_ptr())
        assert (x.torch().dtype, x.torch().data_ptr()) == (original.dtype, original.data_ptr())


def test_torch_views_and_dlpack_export():
    original = torch.arange(6.0).reshape(2, 3)
    for view in original.T, original.bfloat16()[:, ::2], original._neg_view():
        assert asarray(view).tolist() == view.tolist()
        with pytest.raises(UnsupportedError, match="to be shared"):
            from_torch(view)
    assert from_torch(original[:0]).shape == (0, 3)
    assert torch.from_dlpack(from_torch(original)).data_ptr() == original.data_ptr()
    exported = torch.from_dlpack(hidet.full([2], 1.5, "bfloat16"))
    assert (exported.dtype, exported.tolist()) == (torch.bfloat16, [1.5, 1.5])


def test_a_tensor_keeps_borrowed_memory_alive():
    x = from_torch(torch.full((1 << 20,), 3.0))
    gc.collect()
    torch.zeros(1 << 20)
    assert (x.numpy() == 3).all()


class Producer:
    """Neither NumPy nor torch, as far as a consumer can tell."""

    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


def test_bfloat16_is_shared_with_any_producer():
    source = torch.arange(6, dtype=torch.bfloat16)
    x = from_dlpack(Producer(source))
    source += 1
    assert (x.dtype, x.tolist()) == (bfloat16, [1, 2, 3, 4, 5, 6])
    assert from_dlpack(Producer(x)).storage.address == from_dlpack(x.numpy()).storage.address == source.data_ptr()
    assert asarray(Producer(source[::2])).tolist() == [1, 3, 5]
    with pytest.raises(UnsupportedError, match="this one is strided"):
        from_dlpack(Producer(source[::2]))


@pytest.mark.parametrize("dtype", [float32, bfloat16], ids=str)
def test_an_export_says_whether_it_is_read_only_and_whether_it_is_a_copy(dtype):
    def flags(x, **options):
        capsule = x.__dlpack__(max_version=(1, 0), **options)
        return ctypes.c_uint64.from_address(ctypes.addressof(dlpack._labels(capsule)) - 8).value

    frozen = from_numpy(np.frombuffer(bytes(8), dtype.numpy))
    assert (flags(frozen), flags(frozen.copy()), flags(frozen, copy=True)) == (1, 0, 2)
    assert not from_dlpack(Producer(frozen)).numpy().flags.writeable


def test_a_torch_tensor_whose_storage_was_freed_is_refused():
    freed = torch.ones(4, 4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(HidetValueError, match="its storage has been freed"):
        asarray(freed)
