"""Keep a build's packed weights in step with the torch tensors that they were made from."""

import operator
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from attrs import frozen

from hidet_core import CompiledGraph, Tensor

Run: TypeAlias = Callable[[Sequence[Tensor]], list[Tensor]]

_address = operator.methodcaller("data_ptr")
_version = operator.attrgetter("_version")


def _versions(tensors: Sequence[Any]) -> list[int]:
    """With each tensor's identity, since another on the same memory may have a counter of its own."""
    try:
        return [*map(_version, tensors), *map(id, tensors)]
    except RuntimeError:  # a tensor made in inference mode has no counter
        return [*(0 if tensor.is_inference() else tensor._version for tensor in tensors), *map(id, tensors)]


@frozen
class _Binding:
    run: Run
    versions: list[int]
    watchers: list[object]


class Weights:
    """One binding of a build for each set of tensors that it meets, such as each instance of a class.

    A set is known by its addresses. Its binding ends when any of its memory is freed, so that an address cannot be
    mistaken for an earlier owner's, and the packed copy does not outlive the model. `runner` says how a binding is run.
    """

    def __init__(self, build: CompiledGraph, names: Sequence[str], runner: Callable[[CompiledGraph], Run]) -> None:
        self._build, self._names, self._runner = build, names, runner
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._watched: list[int] | None = None
        _everywhere.add(self)

    def bound(self, tensors: Sequence[Any]) -> Run:
        """What runs the build with the present values of `tensors`."""
        watched = tensors if self._watched is None else [tensors[position] for position in self._watched]
        key = tuple(map(_address, watched))
        binding = self._bindings.get(key)
        if binding is not None and binding.versions == _versions(watched):
            return binding.run
        del binding
        self._bindings.pop(key, None)  # the old copy goes before the new one is made
        versions = _versions(watched)
        compiled = self._build.bind(dict(zip(self._names, tensors, strict=True)))
        return self._remember(watched, versions, self._runner(compiled))

    def _remember(self, watched: Sequence[Any], versions: list[int], run: Run) -> Run:
        key, owner = tuple(map(_address, watched)), weakref.ref(self)

        def forget(_: object) -> None:
            if (weights := owner()) is not None:
                weights._bindings.pop(key, None)

        watchers: list[object] = [weakref.ref(tensor.untyped_storage(), forget) for tensor in watched]
        self._bindings[key] = _Binding(run, versions, watchers)
        return run

    def pin(self, tensors: Sequence[Any], leaving: Collection[int]) -> None:
        """Bind for good: the tensors whose `id` is in `leaving` are about to lose their values."""
        run = self.bound(tensors)
        self._watched = [position for position, tensor in enumerate(tensors) if id(tensor) not in leaving]
        staying = [tensors[position] for position in self._watched]
        self._bindings.clear()
        self._remember(staying, _versions(staying), run)
        if len(staying) < len(tensors):
            _everywhere.discard(self)


_everywhere: weakref.WeakSet[Weights] = weakref.WeakSet()


def refresh() -> None:
    """Make every compiled graph read its weights again on its next call. Nothing is compiled.

    It is needed after an update that torch's version counter does not see: one through `.data` or NumPy, or to a
    tensor that was made in inference mode.
    """
    for weights in list(_everywhere):
        weights._bindings.clear()
