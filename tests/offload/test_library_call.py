"""Steps that a library runs, on the CPU."""

import ctypes
import json

import numpy as np
import pytest

import hidet
import hidet_ops as ops
from hidet.cli import main
from hidet_core import PluginError, TensorPattern, UnsupportedError, op_pattern
from hidet_offload import Invocation
from hidet_ops.arithmetic import ExpOp
from hidet_ops.matmul import MatmulOp
from tests.support.graphs import trace, weight
from tests.support.libraries import computing
from tests.support.onnx_models import make_model, randn

PRODUCT = op_pattern(MatmulOp, TensorPattern.tensors(2))


def layer(w, **options):
    return hidet.compile(trace(lambda x: ops.relu(ops.abs(x) @ w), ["n", 4]), libraries=["toy"], **options)


def check(compiled, w, rows=3):
    x = randn(rows, 4)
    np.testing.assert_allclose(compiled(x).numpy(), np.maximum(abs(x) @ w.numpy(), 0), atol=1e-5)


def test_a_step_is_lowered_once_for_each_set_of_sizes(install):
    install(("toy.product", PRODUCT, None, lowering := computing(np.matmul)))
    compiled = layer(w := weight(4, 6))
    assert [bool(step.call) for step in compiled.kernels] == [False, True, False]
    for rows in 3, 3, 7, 0, 3:
        check(compiled, w, rows)
    assert [call.inputs[0].shape for call in lowering.calls] == [(3, 4), (7, 4)]
    assert lowering.calls[0].kept is lowering.calls[1].kept


def test_a_lowering_is_given_the_real_target(install):
    install(("toy.product", PRODUCT, None, lowering := computing(np.matmul)), load=lambda: "the library")
    with hidet.option.context():
        hidet.option.num_threads(1)
        check(layer(w := weight(4, 6), arch="x86-64-v2"), w)
    (call,) = lowering.calls
    assert (call.target.arch, str(call.device), call.threads, call.library) == ("x86-64-v2", "cpu", 1, "the library")
    assert [x.constant is not None for x in call.inputs] == [False, True]


def test_operands_are_stored_as_the_layout_asks(install):
    install(("toy.product", PRODUCT, None, lowering := computing(np.matmul), lambda match: [None, (1, 0), (1, 0)]))
    check(layer(w := weight(4, 6)), w)
    (call,) = lowering.calls
    assert [(x.shape, x.strides) for x in (call.inputs[1], *call.outputs)] == [((4, 6), (1, 4)), ((3, 6), (1, 3))]


def test_new_weights_are_lowered_anew(install):
    def lowering(call):
        call.kept.setdefault(
            "copy", np.ctypeslib.as_array((ctypes.c_float * 24).from_address(call.inputs[1].constant)).copy()
        )
        return computing(lambda x, w: x @ call.kept["copy"].reshape(4, 6))(call)

    install(("toy.product", PRODUCT, None, lowering))
    compiled = layer(w := weight(4, 6))
    check(compiled, w)
    compiled.set_weights(layer(other := weight(4, 6)).weights)
    check(compiled, other)


def test_integers_and_reals_reach_a_c_function_in_their_places(install):
    seen, kinds = (
        [],
        [ctypes.c_int64, ctypes.c_float] * 4 + [ctypes.c_int32, ctypes.c_double] * 4 + [ctypes.c_int64] * 8,
    )
    function, values = ctypes.CFUNCTYPE(None, *kinds)(lambda *given: seen.append(given)), range(-12, 12)
    arguments = [kind(value) for kind, value in zip(kinds, values, strict=True)]
    install(("toy.product", PRODUCT, None, lambda call: [Invocation(function, *arguments)]))
    layer(weight(4, 6))(randn(1, 4))
    assert seen == [tuple(values)]


def test_a_library_step_in_a_loop(install):
    install(("toy.product", PRODUCT, None, lowering := computing(np.matmul)))
    body = "g (int64 i, bool c, float[n,4] h) => (bool d, float[n,4] k) { d = Identity(c) k = MatMul(h, w) }"
    model = make_model("float[n,4] x, int64 trips", f'y = Loop(trips, "", x) <body = {body}>', w=(w := randn(4, 4)))
    found = hidet.compile(model, libraries=["toy"]).run({"x": (x := randn(2, 4)), "trips": np.array(3)})
    np.testing.assert_allclose(found["y"], x @ w @ w @ w, atol=1e-4)
    assert len(lowering.calls) == 1


@pytest.mark.parametrize(
    ("lowering", "message"),
    [
        (computing(np.matmul, status=5), r"toy\.product.*returned 5"),
        (lambda call: 1 / 0, r"the lowering of toy\.product.*ZeroDivisionError"),
        (lambda call: None, "must return a list of Invocations"),
        (lambda call: [Invocation(print)], "must call ctypes functions"),
        (lambda call: [Invocation(ctypes.CDLL(None).abs, 1.5)], "passes 1.5; expected an operand"),
    ],
)
def test_a_failure_is_raised_at_every_call(install, lowering, message):
    install(("toy.product", PRODUCT, None, lowering))
    compiled = layer(weight(4, 6))
    for _ in range(2):
        with pytest.raises(PluginError, match=message):
            compiled(randn(2, 4))


def test_a_saved_graph_needs_its_library_only_to_run(install, tmp_path, capsys):
    missing = []

    def load():
        if missing:
            raise UnsupportedError("toy is missing; apt install toy")

    exponential = op_pattern(ExpOp, TensorPattern.tensors(1))
    install(
        ("toy.product", PRODUCT, None, computing(np.matmul)),
        ("toy.exp", exponential, lambda m: "too hard", None),
        load=load,
    )
    w, path = weight(4, 6), tmp_path / "model.hidet"
    layer(w).save(path)
    check(hidet.load_compiled_graph(path), w)
    hidet.compile(trace(lambda x: ops.exp(x @ w), [2, 4]), libraries=["toy"]).save(path)

    missing.append(True)
    with pytest.raises(UnsupportedError, match="apt install toy"):
        hidet.load_compiled_graph(path)
    with pytest.raises(UnsupportedError, match="apt install toy"):
        layer(w)
    assert main(["inspect", str(path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["kernels"][0]["name"] == "toy.product"
    assert [(each["composite"], each["reason"]) for each in report["declined"]] == [("toy.exp", "too hard")]
    assert main(["inspect", str(path)]) == 0
    assert "too hard" in capsys.readouterr().out
    assert main(["export-c", str(path), "-o", str(tmp_path / "out")]) == 1
