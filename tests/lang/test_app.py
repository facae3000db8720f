import numpy as np
import pytest

import hidet
from hidet.drivers import build_task
from hidet.lang.types import f32
from hidet.runtime import CompiledTask, create_compiled_app, load_compiled_app, save_compiled_app
from tests.support.archives import members

ATTRIBUTES = {"eos": [1, 2**70], "name": "é", "deep": {"none": None, "rate": 0.1, "flag": True}}


@pytest.fixture(scope="module")
def app():
    w, x, cache = hidet.randn([32, 32]), hidet.symbol(["n", 32]), hidet.symbol([64, 32])
    with hidet.script_module() as module:

        @hidet.script
        def launch(x: ~f32):
            x[0] = 7.0

    graphs = {
        "prefill": hidet.compile(hidet.trace_from(x @ w)),
        "decode": hidet.compile(hidet.trace_from((cache + 1) @ w.copy()), donate={"input_0": "output_0"}),
    }
    modules = {"mark": module.build(), "../relu": build_task(hidet.ops.relu(x).op.task, "cpu")}
    keys = hidet.zeros([64, 32])
    tensors = {
        "keys": keys,
        "values": hidet.zeros([64, 32]),
        "alias": keys,
        "step": hidet.asarray(3),
        "none": hidet.zeros([0]),
    }
    return create_compiled_app(graphs, modules, tensors, ATTRIBUTES, name="chat")


def test_all_four_dicts_survive(app, tmp_path, monkeypatch):
    save_compiled_app(app, tmp_path / "app")
    monkeypatch.setenv("PATH", "")
    loaded, x = load_compiled_app(tmp_path / "app"), hidet.randn([3, 32])
    assert (repr(loaded), repr(loaded.attributes)) == (repr(app), repr(ATTRIBUTES))
    assert loaded.graphs["prefill"](x).tolist() == app.graphs["prefill"](x).tolist()
    assert isinstance(loaded.modules["../relu"], CompiledTask)
    assert loaded.modules["../relu"](x).tolist() == np.maximum(x.numpy(), 0).tolist()
    assert {k: (v.dtype, v.tolist()) for k, v in loaded.tensors.items()} == {
        k: (v.dtype, v.tolist()) for k, v in app.tensors.items()
    }
    loaded.save(tmp_path / "again")
    assert members(tmp_path / "again") == members(tmp_path / "app")


def test_equal_weights_are_stored_and_loaded_once(app, tmp_path):
    app.save(tmp_path / "app")
    [weight] = app.graphs["prefill"].weights
    assert list(members(tmp_path / "app").values()).count(weight.numpy().tobytes()) == 1
    [first], [second] = (graph.weights for graph in load_compiled_app(tmp_path / "app").graphs.values())
    assert first is second


@pytest.mark.parametrize("mmap", [False, True])
def test_tensors_are_private_and_writable(app, tmp_path, mmap):
    app.save(path := tmp_path / "app")
    before, loaded, other = path.read_bytes(), load_compiled_app(path, mmap=mmap), load_compiled_app(path, mmap=mmap)
    loaded.graphs["decode"](loaded.tensors["keys"])
    loaded.modules["mark"](loaded.tensors["keys"])
    assert loaded.tensors["alias"].numpy()[0, 0] == 7 and loaded.tensors["keys"].numpy().all()
    assert not loaded.tensors["values"].numpy().any() and not other.tensors["keys"].numpy().any()
    assert path.read_bytes() == before


def test_equal_tensors_that_are_stored_once_do_not_share_memory(tmp_path):
    create_compiled_app({}, {}, {str(i): hidet.zeros([2048]) for i in range(600)}, {}).save(tmp_path / "app")
    tensors = load_compiled_app(tmp_path / "app").tensors
    for name, tensor in tensors.items():
        tensor.numpy()[:] = int(name)
    assert [tensor.numpy().mean() for tensor in tensors.values()] == list(range(600))


CYCLE = []
CYCLE.append(CYCLE)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ((1, 2), " is of type tuple"),
        ({"a": [np.float64(1)]}, r"\['a'\]\[0\] is of type float64"),
        (float("nan"), " is nan"),
        ({1: 2}, " has a key that is not a string"),
        (CYCLE, r"\[0\] holds itself"),
    ],
)
def test_an_attribute_that_json_would_change_is_named(tmp_path, value, message):
    with pytest.raises(hidet.HidetValueError, match=f"the attribute 'bad'{message}"):
        create_compiled_app({}, {}, {}, {"bad": value})
    (app := create_compiled_app({}, {}, {}, {})).attributes["bad"] = value
    with pytest.raises(hidet.HidetValueError, match="the attribute 'bad'"):
        app.save(tmp_path / "app")


def test_other_mistakes(app, tmp_path):
    app.save(tmp_path / "app")
    for mistake, message in [
        (lambda: create_compiled_app({"g": hidet.FlowGraph([])}, {}, {}, {}), "'g' must be a CompiledGraph"),
        (lambda: create_compiled_app([], {}, {}, {}), "graphs of an app must be a dict"),
        (lambda: create_compiled_app({}, {}, {"t": hidet.symbol([1])}, {}), "'t' is symbolic"),
        (lambda: hidet.load_compiled_graph(tmp_path / "app"), "holds a compiled app"),
    ]:
        with pytest.raises(hidet.HidetError, match=message):
            mistake()
