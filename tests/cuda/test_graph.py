from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import hidet
from hidet import cuda, ops
from hidet_cuda import graph as graphs
from hidet_cuda.driver import bindings, call
from hidet_cuda.gpu import find_gpu
from tests.support.gpus import compile_for_gpu
from tests.support.operators import randn


def model(x):
    return [ops.softmax(x, 0) + x, x * 2]


def check(outputs, array):
    for found, expected in zip(outputs, model(hidet.asarray(array)), strict=True):
        np.testing.assert_allclose(found.cpu().numpy(), expected.numpy(), rtol=1e-5, atol=1e-6, strict=True)


@pytest.fixture(scope="module")
def compiled():
    return compile_for_gpu(model, [["n", 8]])


def test_results_belong_to_the_caller_and_each_shape_is_captured_once(compiled):
    arrays, graph = [randn(n, 8) for n in (3, 3, 70, 0, 3, 70)], compiled.cuda_graph()
    with mock.patch.object(graphs, "_Capture", wraps=graphs._Capture) as capture:
        results = [graph.run_async([array]) for array in arrays]
    assert capture.call_count == 3
    for outputs, array in zip(results, arrays, strict=True):
        check(outputs, array)
    check(graph.outputs, arrays[-1])
    check(graph.run(), arrays[-1])


def test_the_captures_are_bounded_and_outlive_the_workspace_of_plain_runs(compiled):
    graph, first = compiled.cuda_graph(randn(1, 8)), randn(1, 8)
    compiled(hidet.asarray(randn(500, 8), device="cuda"))
    cuda.empty_cache()
    check(graph.run([first]), first)
    for n in range(2, 22):
        graph.run([randn(n, 8)])
    assert len(graph._captures) == 16
    check(graph.run([first]), first)


def test_a_graph_of_fixed_sizes_is_captured_at_once():
    x = hidet.symbol([3, 8], device="cuda")
    graph, array = hidet.trace_from(model(x)).cuda_graph(), randn(3, 8)
    assert isinstance(graph, hidet.cuda.graph.CudaGraph)
    assert [tensor.shape for tensor in graph.inputs + graph.outputs] == [(3, 8)] * 3
    check(graph.run_async([array], cuda.Stream()), array)


def test_threads_share_a_graph_on_streams_of_their_own(compiled):
    graph, arrays = compiled.cuda_graph(), [randn(5, 8) for _ in range(12)]

    def run(number):
        with cuda.Stream():
            inputs = [hidet.asarray(arrays[number], device="cuda")]
            return (graph if number % 2 else compiled).run_async(inputs)

    with ThreadPoolExecutor(3) as threads:
        for outputs, array in zip(threads.map(run, range(len(arrays))), arrays, strict=True):
            check(outputs, array)


def test_a_donated_input_is_updated_in_place():
    compiled = compile_for_gpu(lambda state, x: state + x, [[4], [4]], donate={"input_0": "output_0"})
    graph, states = compiled.cuda_graph(), [hidet.zeros([4], device="cuda") for _ in "ab"]
    for state in states[0], states[1], states[0]:
        (y,) = graph.run([state, np.ones(4, np.float32)])
        assert y.storage.address == state.storage.address
    assert [state.tolist() for state in states] == [[2] * 4, [1] * 4]
    with pytest.raises(hidet.HidetValueError, match="is donated"):
        graph.run([np.ones(4, np.float32)] * 2)


def test_new_weights_are_seen():
    compiled = compile_for_gpu(lambda x: x + hidet.ones([20], device="cuda"), [[20]])
    graph = compiled.cuda_graph()
    assert graph.run()[0].tolist() == [1] * 20
    compiled.set_weights([hidet.full([20], 5.0)])
    assert graph.run()[0].tolist() == [5] * 20


def test_a_kernels_error_is_raised_by_the_run():
    graph = compile_for_gpu(ops.take, [[4], [1]], ["float32", "int64"]).cuda_graph()
    with pytest.raises(hidet.HidetIndexError):
        graph.run([randn(4), np.int64([4])])
    assert graph.run([np.float32([1, 2, 3, 4]), np.int64([3])])[0].tolist() == [4]


def test_a_run_inside_another_librarys_capture_is_refused(compiled):
    x, graph = hidet.asarray(array := randn(2, 8), device="cuda"), compiled.cuda_graph()
    relaxed = bindings("driver").CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    with cuda.Stream() as stream, find_gpu().entered():
        call("cuStreamBeginCapture", stream.handle, relaxed)
        try:
            for runner in compiled, graph:
                with pytest.raises(hidet.UnsupportedError, match="is being captured"):
                    runner.run_async([x])
        finally:
            call("cuGraphDestroy", call("cuStreamEndCapture", stream.handle))
        check(graph.run([x]), array)


def test_mistakes(compiled):
    graph = compiled.cuda_graph()
    with pytest.raises(hidet.HidetValueError, match="sizes are symbolic"):
        graph.run()
    with pytest.raises(hidet.HidetTypeError, match="list of 1 inputs"):
        graph.run([])
    with pytest.raises(hidet.HidetValueError, match="size 9 on axis 1"):
        graph.run([randn(2, 9)])
    with pytest.raises(hidet.HidetTypeError, match="dtype float16"):
        graph.run([randn(2, 8, dtype="float16")])
    with pytest.raises(hidet.UnsupportedError, match="built for CUDA"):
        hidet.trace_from(-hidet.symbol([2])).cuda_graph()
    check(graph.run([array := randn(2, 8)]), array)
