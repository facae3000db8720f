"""Tuning plans with loops, branches, random numbers, host calls and data-dependent dims."""

import numpy as np
import pytest

import hidet
import hidet_ops as ops
from benchmarks.models import fetch
from hidet_core import HostFunction, PluginWarning, compile, load_compiled_graph, option, symbol, trace_from
from hidet_core.runtime.host import HOST_FUNCTIONS
from hidet_ops import cond, host_call, loop, size_from
from hidet_tuning import records, tracing
from tests.support.onnx_models import assert_same_outputs, floats, ints, make_model, randn, run_reference
from tests.support.processes import Sandbox
from tests.support.tuning import double

FAST, X = {"spin": 0, "scratch": True}, np.float32([1, -2, 3, 0, 5, 0, 7])


def chosen(compiled):
    return [step.knobs for step in compiled.kernels if step.schedule == "double"]


def test_a_loop_is_tuned_for_real_and_saved(offer, tmp_path):
    offer({"spin": 0, "factor": 3.0}, FAST)
    x = symbol(["n"])
    graph = trace_from(loop(lambda i, y: [double(y)], [x], count=3), [x])
    with pytest.warns(PluginWarning, match="factor=3.0.* elements differ"):
        compile(graph, space=1, typical_sizes={"n": 7}).save(tmp_path / "model")
    loaded = load_compiled_graph(tmp_path / "model")
    assert chosen(loaded) == [FAST] and loaded(X).tolist() == (8 * X).tolist()


def test_a_data_dependent_dim_is_measured_at_the_sizes_of_a_real_run(offer):
    offer({"spin": 0, "step": 2}, FAST)
    x, count = symbol([7]), symbol([], "int64")
    graph = trace_from(double(ops.full([2 * size_from(count) + 1], 1.5, "float32") + ops.sum(x, [0])), [x, count])
    with pytest.warns(PluginWarning, match="step=2.* is nan"):  # it skips the last element of an odd number
        compiled = graph.build(space=1)
    assert chosen(compiled) == [FAST]
    assert all(compiled(X, np.array(n)).tolist() == [31] * (2 * n + 1) for n in (0, 5000))


def test_a_branch_on_a_constant_is_found_and_a_dead_one_is_left_alone(offer, oracle):
    offer(FAST)
    x, rate = symbol([7]), symbol([], "int64")

    def otherwise():
        return cond(ops.sum(x, [0]) > 1e9, lambda: double(x[:3]), lambda: double(x[:5]))

    compiled = trace_from(cond(ops.equal(rate, 16000), lambda: double(x), otherwise), [x, rate]).build(space=1)
    assert sorted(shape for _, shape in oracle.timed()) == [(5,), (7,)] and chosen(compiled) == [FAST, {}, FAST]
    assert compiled(X, np.array(16000)).tolist() == (2 * X).tolist()


def test_inputs_on_which_a_loop_never_ends_are_passed_over(offer, oracle, monkeypatch):
    monkeypatch.setattr(tracing, "_LOOP_SECONDS", 0.1)
    offer(FAST)
    x = symbol([7])

    def until(test):
        return trace_from(loop(lambda i, y: [~test(y), double(y)], [x], condition=True), [x]).build(space=1)

    assert chosen(until(lambda y: ops.min(y, [0]) < 0)) == [FAST]
    with pytest.warns(RuntimeWarning, match="not tuned: it accepts none of the random inputs .a loop does not end"):
        assert chosen(until(lambda y: ops.min(ops.abs(y), [0]) < 0)) == [{}]


def test_random_numbers_are_the_same_once_tuned(offer, oracle):
    offer(FAST)
    model = make_model("float[n] x", "y = RandomUniformLike <seed=3.0> (x)")
    x = symbol(["n"])
    graph = trace_from(double(hidet.graph.frontend.from_onnx(model)(x)), [x])
    tuned, usual = compile(graph, space=1, typical_sizes={"n": 7}), compile(graph)
    assert chosen(tuned) == [FAST]
    for size in 7, 100, 100:  # at a new size, the alternatives are benchmarked before the call
        assert tuned(np.ones(size, np.float32)).tolist() == usual(np.ones(size, np.float32)).tolist()


def test_host_functions_are_not_called_by_the_tuner(offer, oracle, scratch_registry):
    def note(inputs, outputs):
        calls.append(inputs[0].tolist())
        outputs[0].numpy()[:] = 1

    calls = []
    scratch_registry.add(HOST_FUNCTIONS, HostFunction("note", note))
    offer(FAST)
    x = symbol([7])
    compiled = trace_from(host_call("note", [double(x)], [([2], "float32")]), [x]).build(space=1)
    assert chosen(compiled) == [FAST] and not calls
    assert compiled(X).tolist() == [1, 1] and calls == [(2 * X).tolist()]


def tune_and_compare(model, feeds, budget, atol, **options):
    """Some candidates must have been measured, and the graph must have been timed with them."""
    option.tuning_budget(budget)
    compiled = compile(model, space=1, **options)
    results = [(each["key"]["trial"], each["result"]) for each in records.all_documents()]
    assert any(kind == "time" and result["seconds"] for kind, result in results)
    assert any(kind == "race" and result["choices"] for kind, result in results)
    for each in feeds:
        assert_same_outputs(compiled.run(each), run_reference(model, each), rtol=0, atol=atol)


@pytest.mark.long
@pytest.mark.filterwarnings("error::RuntimeWarning")
class TestRealModels:
    def test_an_lstm(self, offer):
        weights = {"w": randn(1, 512, 64) / 8, "r": randn(1, 512, 128) / 11}
        model = make_model("float[length,batch,64] x", "y = LSTM <hidden_size=128> (x, w, r)", **weights)
        feeds = [{"x": randn(*shape, 64)} for shape in ((30, 4), (3, 1))]
        tune_and_compare(model, feeds, 20, 1e-5, typical_sizes={"length": 30, "batch": 4})

    def test_silero_vad(self, offer, tmp_path):
        Sandbox(tmp_path).run("-m", "pip", "install", "--no-deps", "--target", "wheel", "silero-vad==6.3")
        path = tmp_path / "wheel/silero_vad/data/silero_vad.onnx"
        state = np.zeros((2, 1, 128), np.float32)
        feeds = [{"input": randn(1, n) / 9, "state": state, "sr": np.array(n * 125 // 4)} for n in (512, 256)]
        tune_and_compare(path, feeds, 20, 1e-4)

    def test_a_piper_voice(self, offer):
        path = fetch("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
        feeds = {"input": np.random.randint(1, 120, (1, 41)), "input_lengths": ints(41), "scales": floats(0, 1, 0)}
        tune_and_compare(path, [feeds], 60, 1e-3)
