import pytest

from hidet_core import HidetValueError, PluginError, symbol
from hidet_lang import attrs, grid, register_tensor, script, vload, vstore
from hidet_lang.types import f32
from tests.support.kernels import build_scripted


def kernels(x, y):
    (n,) = x.shape

    def reads_back():
        y[0] += x[0]

    def writes_input():
        x[0] = 1

    def races():
        total = 0.0
        for i in grid(n, attrs="p"):
            total += x[i]

    def nests_parallel():
        for i, _, _ in grid(n, 2, 2, attrs="p.p"):
            y[i] = 0

    def breaks_parallel():
        for _ in grid(n, attrs="p"):
            break

    def sizes_registers():
        register_tensor(f32, [n])

    def addresses_output():
        vstore(~y[0], vload(~x[0], 4))

    def addresses_prologue():
        y[0] = register_tensor(f32, [1])[0]
        vstore(~register_tensor(f32, [4])[0], vload(~x[0], 4))

    @script
    def helper(out: ~f32):
        attrs.func_kind = "cpu_internal"
        out[0] = n

    def hides_size():
        helper(register_tensor(f32, [1]))

    return locals()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("reads_back", "the output y is read back"),
        ("writes_input", "the input x is written"),
        ("races", "total is assigned inside a parallel loop"),
        ("nests_parallel", "a parallel loop cannot be inside another"),
        ("breaks_parallel", "break must be directly inside a serial loop"),
        ("sizes_registers", "a register tensor needs a fixed shape"),
        ("addresses_output", "must be stored element by element"),
        ("addresses_prologue", "accepts a prologue, so it has no address"),
        ("hides_size", "an internal function cannot use n"),
    ],
)
def test_invalid_kernels_are_refused_at_their_line(name, message):
    with pytest.raises(HidetValueError, match=rf"test_verifier\.py:\d+: .*{message}"):
        build_scripted(lambda x, y: script(kernels(x, y)[name]), [symbol(["n"])], ["n"], prologues=[0], before=abs)


def test_parameters_must_be_the_tasks():
    @script
    def kernel(a: f32[5], b: f32[4]):
        b[0] = a[0]

    with pytest.raises(PluginError, match="the parameters of kernel must be"):
        build_scripted(lambda x, y: kernel, [symbol([4])], [4])
    with pytest.raises(PluginError, match="must return a @script function"):
        build_scripted(lambda x, y: None, [symbol([4])], [4])
