"""Whatever is written over a file, what was loaded from it stays as it was."""

import numpy as np
import pytest

import hidet
from hidet import runtime

WEIGHT = np.arange(1 << 14, dtype=np.float32)


def as_app(graph, path):
    runtime.create_compiled_app({"g": graph.build()}, {}, {"t": hidet.ones(WEIGHT.shape)}, {}).save(path)
    app = runtime.load_compiled_app(path)
    return lambda x: app.graphs["g"](app.tensors["t"]) - 1


def as_graph(graph, path):
    graph.build().save(path)
    return hidet.load_compiled_graph(path)


def as_flow_graph(graph, path):
    graph.save(path)
    return hidet.FlowGraph.load(path)


def as_module(graph, path):
    graph.build().graph_module.save(path)
    module, y = runtime.load_compiled_module(path), hidet.empty(WEIGHT.shape)
    return lambda x: module(x, y) or y


def as_task(graph, path):
    graph.build().compiled_tasks[0].save(path)
    task = runtime.load_compiled_task(path)
    return lambda x: task(x, WEIGHT)


@pytest.mark.parametrize("load", [as_app, as_graph, as_flow_graph, as_module, as_task])
def test_a_file_that_is_written_in_place_after_loading(load, tmp_path):
    x = hidet.symbol(WEIGHT.shape)
    run = load(hidet.trace_from(x + hidet.asarray(WEIGHT), x), tmp_path / "saved")
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        file.write_bytes(b"\xff" * file.stat().st_size)
    np.testing.assert_array_equal(run(hidet.zeros(WEIGHT.shape)).numpy(), WEIGHT)
