"""Running a plan: bind the sizes, find memory, and make the one native call."""

import math
from collections.abc import Callable, Sequence
from ctypes import Array, addressof, c_char, c_double, c_int64, c_void_p
from functools import partial
from typing import Any

import numpy as np
from attrs import frozen
from numpy.typing import NDArray

from hidet_core.errors import HidetValueError
from hidet_core.ir.evaluate import size_evaluator
from hidet_core.ir.expr import Shape
from hidet_core.runtime.dispatch import Dispatch
from hidet_core.runtime.host import borrow
from hidet_core.runtime.plan import THREADS, Choices, Launcher, Plan, bucket_of
from hidet_core.tensor.device import HOST, Device
from hidet_core.tensor.storage import ALIGNMENT, Memory, Storage
from hidet_core.tensor.tensor import Tensor

# From an output's position and shape to the address of new memory for it.
Allocate = Callable[[int, Shape], int]

_REMEMBERED_SHAPES = 256
_ADDRESS_SPACE = 1 << 62
_first_byte: Callable[[Any], c_char] = c_char.from_buffer  # before Python 3.12, an array is not typed as a buffer


@frozen(eq=False)
class _Layout:
    """All that follows from the input shapes and the thread count. `arrays` are the `outputs` as NumPy makes them."""

    sizes: "Array[c_int64]"
    outputs: list[tuple[Shape, int]]
    arrays: list[tuple[str, Any, np.dtype[Any]]]
    offsets: list[int]
    workspace_bytes: int
    launch: Launcher


class _Frame:
    """The workspace and the address table of one call in flight. Frames are reused, and never shared."""

    def __init__(self, addresses: list[int]) -> None:
        self.addresses = (c_void_p * len(addresses))(*addresses)
        self.workspace: Storage | None = None
        self.layout: _Layout | None = None


class Executor:
    """A plan with its code and its weights. Any number of threads may call `run` at once.

    `launch` runs the steps as they are. If they have rivals, `dispatch` picks among those for each new shape.
    """

    def __init__(
        self,
        plan: Plan,
        launch: Launcher,
        weights: Sequence[Tensor],
        memory: Memory,
        device: Device,
        dispatch: Dispatch | None = None,
    ) -> None:
        self.plan, self.weights, self.device = plan, [weight.resident() for weight in weights], device
        self._launch, self._memory, self._dispatch = launch, memory, dispatch
        self._layouts: dict[tuple[object, ...], _Layout] = {}
        self._idle: list[_Frame] = []
        is_plain = device == HOST and not plan.donated and plan.program is None
        self._named_inputs = [(spec.name, spec.dtype.numpy) for spec in plan.signature.inputs] if is_plain else None

    def run(
        self,
        inputs: Sequence[Tensor],
        threads: int,
        *,
        seconds: "Array[c_double] | None" = None,
        lasting: bool = False,
        choices: Choices | None = None,
    ) -> list[Tensor]:
        """The outputs, in new memory unless donated. `lasting` outputs will be some other plan's weights.

        `choices` overrule the dispatch table.
        """
        plan = self.plan
        plan.signature.check_types(inputs)
        key = (threads, choices, *[tensor.shape for tensor in inputs])
        storages = [self._storage(tensor, position) for position, tensor in enumerate(inputs)]
        layout = self._layouts.get(key) or self._lay_out(key, inputs, threads, choices)
        if lasting:
            storages += self._memory.allocate_together([nbytes for _, nbytes in layout.outputs], self.device)
        else:
            donated, allocate = self._donated(storages) if plan.donated else {}, self._memory.allocate
            for position, (_, nbytes) in enumerate(layout.outputs):
                storages.append(donated[position] if position in donated else allocate(nbytes, self.device))

        self._launch_on([storage.address for storage in storages], layout, seconds)
        results = zip(plan.signature.outputs, layout.outputs, storages[len(inputs) :], strict=True)
        return [Tensor(shape, spec.dtype, self.device, storage) for spec, (shape, _), storage in results]

    def run_into(self, addresses: Sequence[int], shapes: Sequence[Shape], allocate: Allocate, threads: int) -> None:
        """See `CompiledGraph.run_into`."""
        plan, key = self.plan, (threads, "free", *shapes)
        if (layout := self._layouts.get(key)) is None or plan.donated:
            free, inputs = iter(shapes), []
            for spec, address in zip(plan.signature.inputs, addresses, strict=True):
                shape = spec.shape if all(isinstance(size, int) for size in spec.shape) else tuple(next(free))
                storage = borrow(address, spec.dtype.nbytes * math.prod(shape), self.device)  # type: ignore[arg-type]
                inputs.append(Tensor(shape, spec.dtype, self.device, storage))
            if plan.program is not None:
                for position, y in enumerate(self.run(inputs, threads)):
                    if position not in plan.donated and y.storage is not None:
                        target = borrow(allocate(position, y.shape), y.storage.nbytes, self.device)
                        self._memory.copy_into(target, y.storage)
                return
            self._donated([self._storage(x, position) for position, x in enumerate(inputs)])
            layout = layout or self._lay_out(key, inputs, threads, None)
        outputs = [
            addresses[plan.donated[position]] if position in plan.donated else allocate(position, shape)
            for position, (shape, _) in enumerate(layout.outputs)
        ]
        self._launch_on([*addresses, *outputs], layout, None)

    def run_again(self, feeds: dict[str, Any], threads: int) -> dict[str, NDArray[Any]] | None:
        """A shortcut past `Tensor`, for plain arrays of shapes that `run` has accepted. None if only `run` will do."""
        if self._named_inputs is None or len(feeds) != len(self._named_inputs):
            return None
        key: list[object] = [threads, None]
        held, results = [], {}
        try:
            for name, dtype in self._named_inputs:
                array = feeds[name]
                if type(array) is not np.ndarray or array.dtype != dtype or not array.flags.carray:
                    return None
                key.append(array.shape)
                held.append(_first_byte(array))
            layout = self._layouts[tuple(key)]
            for name, shape, dtype in layout.arrays:
                results[name] = array = np.empty(shape, dtype)
                held.append(_first_byte(array))
        except (KeyError, MemoryError, ValueError):  # the last for an empty array, or a type with no buffer format
            return None
        self._launch_on([*map(addressof, held)], layout, None)
        return results

    def _launch_on(self, addresses: list[Any], layout: _Layout, seconds: "Array[c_double] | None") -> None:
        frame = self._frame(layout)
        frame.addresses[: len(addresses)] = addresses
        failure = layout.launch(frame.addresses, layout.sizes, seconds)
        self._idle.append(frame)
        if failure is not None:
            raise self.plan.steps[failure[0]].error(failure[1])

    def rehearse(self, inputs: Sequence[Tensor], threads: int, choices: Choices) -> tuple[list[Tensor], list[float]]:
        """The outputs and each step's seconds, from a run that leaves even donated inputs as they were."""
        donated, seconds = self.plan.donated.values(), (c_double * len(self.plan.steps))()
        spared = [tensor.copy() if position in donated else tensor for position, tensor in enumerate(inputs)]
        return self.run(spared, threads, seconds=seconds, choices=choices), list(seconds)

    def _storage(self, tensor: Tensor, position: int) -> Storage:
        if tensor.storage is None or (tensor.device is not self.device and tensor.device != self.device):
            found = "symbolic" if tensor.storage is None else f"on {tensor.device}"
            name = self.plan.signature.inputs[position].name
            raise HidetValueError(f"the input {name!r} is {found}, expected values on {self.device}")
        # A frontend leaves a literal's data on the host.
        return tensor.storage if tensor.storage.device is self.device else tensor.resident().storage or tensor.storage

    def _donated(self, inputs: list[Storage]) -> dict[int, Storage]:
        """The memory of each output that takes an input's."""
        specs, givers = self.plan.signature.inputs, set(self.plan.donated.values())
        for position in givers:
            if inputs[position].device is HOST and not inputs[position].owner.flags.writeable:
                raise HidetValueError(f"the input {specs[position].name!r} is donated, but its memory is read-only")
        # In order of address, a block overlaps an earlier one only if it overlaps the one that ends last.
        reach = furthest = 0
        for start, nbytes, position in sorted([(x.address, x.nbytes, i) for i, x in enumerate(inputs) if x.nbytes]):
            if start < reach and (position in givers or furthest in givers):
                giver, other = (position, furthest) if position in givers else (furthest, position)
                raise HidetValueError(f"the donated input {specs[giver].name!r} overlaps {specs[other].name!r}")
            if start + nbytes > reach:
                reach, furthest = start + nbytes, position
        return {output: inputs[position] for output, position in self.plan.donated.items()}

    def _lay_out(
        self, key: tuple[object, ...], inputs: Sequence[Tensor], threads: int, choices: Choices | None
    ) -> _Layout:
        plan = self.plan
        bound = plan.signature.bind([tensor.shape for tensor in inputs])
        value = size_evaluator({THREADS: threads} | {s: size for s, size in bound.items() if isinstance(size, int)})
        outputs, arrays = [], []
        for spec in plan.signature.outputs:
            shape, nbytes = tuple(map(value, spec.shape)), spec.dtype.nbytes
            for size in shape:
                nbytes *= size
            outputs.append((shape, nbytes))
            arrays.append((spec.name, shape, spec.dtype.numpy))
        offsets = [0]
        for slot in plan.slots:
            offsets.append(offsets[-1] + -(-max(map(value, slot)) // ALIGNMENT) * ALIGNMENT)
        if (total := offsets[-1] + sum(nbytes for _, nbytes in outputs)) >= _ADDRESS_SPACE:
            raise HidetValueError(f"these input shapes need {total} bytes, more than can be addressed")
        sizes = (c_int64 * len(plan.symbols))(*map(value, plan.symbols))
        launch = self._launch
        if self._dispatch is not None:
            choices = choices or self._dispatch.choose(bucket_of(sizes[1:]), partial(self.rehearse, inputs, threads))
            if choices is None:  # the defaults serve this call, and the next one asks again
                return _Layout(sizes, list(outputs), arrays, offsets[:-1], offsets[-1], launch)
            launch = self._dispatch.launcher(choices)
        layout = _Layout(sizes, list(outputs), arrays, offsets[:-1], offsets[-1], launch)
        if len(self._layouts) >= _REMEMBERED_SHAPES:
            self._layouts = {}
        self._layouts[key] = layout
        return layout

    def _frame(self, layout: _Layout) -> _Frame:
        signature = self.plan.signature
        try:
            frame = self._idle.pop()
        except IndexError:
            weights = [weight.storage.address for weight in self.weights if weight.storage is not None]
            frame = _Frame([0] * (len(signature.inputs) + len(signature.outputs)) + weights + [0] * len(layout.offsets))
        if frame.layout is not layout:
            if frame.workspace is None or frame.workspace.nbytes < layout.workspace_bytes:
                frame.workspace = self._memory.allocate(layout.workspace_bytes, self.device, lasting=True)
            base = frame.workspace.address
            frame.addresses[len(frame.addresses) - len(layout.offsets) :] = [base + offset for offset in layout.offsets]
            frame.layout = layout
        return frame
