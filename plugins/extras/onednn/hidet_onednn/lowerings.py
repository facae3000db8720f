"""Each composite as a primitive. A run points the primitive's memories at its tensors, and executes it."""

import math
from collections.abc import Mapping, Sequence
from ctypes import Structure, c_int, c_void_p
from typing import NamedTuple

from hidet_offload import Invocation, LibraryCall, Operand
from hidet_offload.patterns import Epilogue
from hidet_onednn.library import Dnnl, Handle, dims

_SOURCE, _SECOND_SOURCE, _RESULT, _WEIGHTS, _BIAS, _SCRATCHPAD = 1, 2, 17, 33, 41, 80
_FIRST_POST_OPERATION = (1 << 14, 1 << 15)  # which of the two depends on the minor version
_INFERENCE, _DIRECT, _SOFTMAX, _LOG_SOFTMAX, _ALLOCATE = 96, 1, 0x30000, 0x30001, -1
_ELTWISE = {"relu": ("relu", 0.0, 0.0), "relu6": ("clip", 0.0, 6.0), "silu": ("swish", 1.0, 0.0)}


class _Argument(Structure):
    _fields_ = (("number", c_int), ("memory", c_void_p))


class _Bound(NamedTuple):
    """An operand, as the library is to see it."""

    operand: Operand
    layout: Handle


class _Script:
    def __init__(self, call: LibraryCall) -> None:
        self._call, self.invocations = call, list[Invocation]()
        self.dnnl: Dnnl = call.library
        self._stream = self.dnnl.stream()

    def bind(self, x: Operand, shape: Sequence[int] | None = None) -> _Bound:
        """With a `shape`, the operand must be row-major."""
        strides = x.strides if shape is None else [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return _Bound(x, self.dnnl.layout(x.shape if shape is None else shape, strides))

    def _memory(self, bound: _Bound) -> Handle:
        memory = self.dnnl.memory(bound.layout, bound.operand.constant)
        if bound.operand.constant is None:
            self.invocations.append(Invocation(self.dnnl.dnnl_memory_set_data_handle, memory, bound.operand))
        return memory

    def _execution(self, descriptor: Handle, memories: Mapping[int, Handle]) -> Invocation:
        dnnl, scratchpad = self.dnnl, self.dnnl.layout_in(descriptor, _SCRATCHPAD)
        if nbytes := dnnl.dnnl_memory_desc_get_size(scratchpad):
            memories = {**memories, _SCRATCHPAD: dnnl.memory(scratchpad, self._call.workspace(nbytes))}
        arguments = (_Argument * len(memories))(*[_Argument(number, x.address) for number, x in memories.items()])
        primitive = dnnl.create("primitive", descriptor)
        primitive.needs += (memories,)
        return Invocation(dnnl.dnnl_primitive_execute, primitive, self._stream, len(memories), arguments)

    def _weights(self, given: _Bound, wanted: Handle) -> Handle:
        """In the primitive's layout. A constant is reordered now, once for all sizes that want that layout."""
        dnnl, is_constant = self.dnnl, given.operand.constant is not None
        if dnnl.dnnl_memory_desc_equal(given.layout, wanted):
            return self._memory(given)
        reordered: dict[Handle, Handle] = self._call.kept
        for layout, memory in reordered.items():
            if dnnl.dnnl_memory_desc_equal(layout, wanted):
                return memory
        memory = dnnl.memory(wanted, _ALLOCATE)
        reorder = self._execution(dnnl.reorder(given.layout, wanted), {_SOURCE: self._memory(given), _RESULT: memory})
        if is_constant:
            dnnl.call("primitive_execute", *reorder.arguments)
            reordered[wanted] = memory
        else:
            self.invocations.append(reorder)
        return memory

    def attributes(self, epilogue: Epilogue, addend: _Bound | None) -> Handle:
        eltwise = _ELTWISE.get(epilogue.activation or "")
        if epilogue.activation == "gelu":
            eltwise = ("gelu_tanh" if self._call.operators[-1][1]["approximate"] else "gelu_erf", 0.0, 0.0)
        return self.dnnl.attributes(addend and addend.layout, eltwise)

    def run(self, descriptor: Handle, operands: Mapping[int, _Bound | None]) -> list[Invocation]:
        dnnl, memories = self.dnnl, {}
        for number, bound in operands.items():
            if bound and number == _WEIGHTS:
                memories[number] = self._weights(bound, dnnl.layout_in(descriptor, _WEIGHTS))
            elif bound and number == _SECOND_SOURCE:
                numbers = (first | number for first in _FIRST_POST_OPERATION)
                known = next(n for n in numbers if dnnl.dnnl_memory_desc_get_size(dnnl.layout_in(descriptor, n)))
                memories[known] = self._memory(bound)
            elif bound:
                memories[number] = self._memory(bound)
        return [*self.invocations, self._execution(descriptor, memories)]


def lower_conv(epilogue: Epilogue, call: LibraryCall) -> list[Invocation]:
    script, (x, w, *addends), (y,), attrs = _Script(call), call.inputs, call.outputs, call.attrs
    groups, rank = attrs["groups"], len(attrs["stride"])
    shape = w.shape if groups == 1 else (groups, w.shape[0] // groups, *w.shape[1:])
    source, weights, result = script.bind(x), script.bind(w, shape), script.bind(y)
    bias = script.bind(addends[0], w.shape[:1]) if epilogue.bias else None
    addend = script.bind(addends[-1]) if epilogue.add else None
    layouts = source.layout, script.dnnl.layout(shape), bias and bias.layout, result.layout
    windows = attrs["stride"], [gap - 1 for gap in attrs["dilations"]], attrs["padding"][:rank], attrs["padding"][rank:]
    descriptor = script.dnnl.descriptor(
        "convolution_forward", script.attributes(epilogue, addend), _INFERENCE, _DIRECT, *layouts, *map(dims, windows)
    )
    return script.run(
        descriptor, {_SOURCE: source, _WEIGHTS: weights, _BIAS: bias, _SECOND_SOURCE: addend, _RESULT: result}
    )


def lower_matmul(epilogue: Epilogue, call: LibraryCall) -> list[Invocation]:
    script, (a, b, *addends), (c,) = _Script(call), call.inputs, call.outputs

    def shaped(x: Operand) -> tuple[int, ...]:
        """The library wants equal ranks. Against one matrix, all the rows of a batch make one GEMM."""
        if len(b.shape) == 2:
            return x.size // x.shape[-1], x.shape[-1]
        return *[1] * (len(c.shape) - len(x.shape)), *x.shape

    source, weights, result = (script.bind(x, shaped(x)) for x in (a, b, c))
    bias = script.bind(addends[0], [*[1] * (len(shaped(c)) - 1), c.shape[-1]]) if epilogue.bias else None
    addend = script.bind(addends[-1], shaped(c)) if epilogue.add else None
    wanted = weights.layout if b.constant is None else script.dnnl.layout(shaped(b))
    layouts = source.layout, wanted, bias and bias.layout, result.layout
    descriptor = script.dnnl.descriptor("matmul", script.attributes(epilogue, addend), *layouts)
    return script.run(
        descriptor, {_SOURCE: source, _WEIGHTS: weights, _BIAS: bias, _SECOND_SOURCE: addend, _RESULT: result}
    )


def lower_softmax(log: bool, call: LibraryCall) -> list[Invocation]:
    script = _Script(call)
    source, result = script.bind(call.inputs[0]), script.bind(call.outputs[0])
    arguments = _INFERENCE, _LOG_SOFTMAX if log else _SOFTMAX, source.layout, result.layout, call.attrs["axis"]
    descriptor = script.dnnl.descriptor("softmax_forward", script.dnnl.attributes(), *arguments)
    return script.run(descriptor, {_SOURCE: source, _RESULT: result})
