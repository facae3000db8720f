"""Inputs for a model: from a file, or made up."""

import math
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hidet.cli.building import by_name, parse_size
from hidet.cli.npz import read_npz
from hidet.cli.text import printable
from hidet_core import HidetIndexError, HidetValueError, TensorSpec, suggest
from hidet_core.ir import bfloat16, size_evaluator
from hidet_core.runtime import Signature

Arrays: TypeAlias = dict[str, NDArray[Any]]

# What a free size is tried at, until the model's guards are content and no input is too large.
_USUAL_SIZES = (128, 224, 256, 64, 32, 16, 8, 6, 4, 3, 2, 1)
_MOST_ELEMENTS = 1 << 22


def choose_shapes(
    signature: Signature, sizes: Mapping[str, int] = {}, shapes: Mapping[str, Sequence[int | str]] = {}
) -> list[tuple[int, ...]]:
    """A valid shape for each input, in keeping with the `sizes` and `shapes` that are given by name.

    Of the other free sizes, a batch is 1 and the rest are the first of some usual ones that suits the model.
    """
    specs, symbols = {spec.name: spec for spec in signature.inputs}, {each.name: each for each in signature.symbols}
    for names, known, kind in (sizes, symbols, "free size"), (shapes, specs, "input"):
        if unknown := [name for name in names if name not in known]:
            raise HidetValueError(f"the model has no {kind} {unknown[0]!r}; {suggest(unknown[0], known)}")
    given = {symbols[name]: size for name, size in sizes.items()}
    for name, shape in shapes.items():
        pairs = zip(specs[name].shape, shape, strict=False)
        given = {s: size for old, size in pairs for s in symbols.values() if s is old and isinstance(size, int)} | given
    batches = {spec.shape[0] for spec in signature.inputs if len(spec.shape) > 1}

    def shape_of(spec: TensorSpec, batch: int, usual: int) -> tuple[int, ...]:
        value = size_evaluator({s: batch if s in batches else usual for s in symbols.values()} | given)
        asked = dict(enumerate(shapes.get(spec.name, spec.shape)))
        return tuple(n if isinstance(n, int) else max(0, value(spec.shape[axis])) for axis, n in asked.items())

    if wrong := [name for name, shape in shapes.items() if len(shape) != len(specs[name].shape)]:
        raise HidetValueError(f"the shape for {wrong[0]!r} has the wrong rank; the model declares {specs[wrong[0]]}")
    valid, refusals = [], []
    for batch, usual in [*((1, n) for n in _USUAL_SIZES), *((n, n) for n in reversed(_USUAL_SIZES))]:
        chosen = [shape_of(spec, batch, usual) for spec in signature.inputs]
        try:
            signature.bind(chosen)
        except HidetValueError as error:
            refusals.append(error)
            continue
        if max(map(math.prod, chosen), default=0) <= _MOST_ELEMENTS:
            return chosen
        valid.append(chosen)
    if not valid:
        raise HidetValueError(f"cannot choose sizes for the inputs; give them with --size: {refusals[0]}")
    return min(valid, key=lambda chosen: sum(map(math.prod, chosen)))


def make_up(specs: Sequence[TensorSpec], shapes: Sequence[Sequence[int]], *, varied: bool = True) -> Arrays:
    """The same values each time. Floats are normal, and a mask hides nothing.

    Integers are 0 or 1, which index any table; or, unless `varied`, all 1, which also divides and counts.
    """
    random, feeds = np.random.default_rng(0), {}
    for spec, shape in zip(specs, shapes, strict=True):
        if re.search("mask", spec.name, re.IGNORECASE) and not spec.dtype.is_float():
            values: Any = np.ones(shape)
        elif spec.dtype.is_float():
            values = random.standard_normal(shape)
        else:
            values = random.integers(0, 2, shape) if varied else np.ones(shape)
        feeds[spec.name] = np.asarray(values).astype(spec.dtype.numpy)
    return feeds


def carried(feeds: Arrays, specs: Sequence[TensorSpec]) -> Arrays:
    """The arrays of a .npz file, as the model takes them: the format has no bfloat16, so float32 carries it."""
    narrow = [spec.name for spec in specs if spec.dtype is bfloat16]
    return {
        name: x.astype(bfloat16.numpy) if name in narrow and x.dtype == np.float32 else x for name, x in feeds.items()
    }


def add_inputs(parser: ArgumentParser, *, file: bool = True) -> None:
    group = parser.add_mutually_exclusive_group()
    if file:
        group.add_argument("--inputs", metavar="IN.npz", type=Path, help="one array for each input (default: made up)")
    words = "a value for one of the model's free sizes, which stays free in the build (repeatable)"
    group.add_argument("--size", metavar="NAME=128", type=parse_size, action="append", help=words)


def shapes_for(arguments: Namespace, signature: Signature) -> list[tuple[int, ...]]:
    sizes, shapes = by_name(arguments.size, "--size", "values"), by_name(arguments.shape, "--shape", "shapes")
    return choose_shapes(signature, sizes, shapes)


def inputs_for(arguments: Namespace, signature: Signature, attempt: Callable[[Arrays], object]) -> Arrays:
    """The arrays of `--inputs`, or else the first made-up ones on which `attempt` raises nothing."""
    if arguments.inputs is not None:
        attempt(feeds := carried(read_npz(arguments.inputs), signature.inputs))
        return feeds
    shapes = shapes_for(arguments, signature)
    for varied in True, False:
        try:
            attempt(feeds := make_up(signature.inputs, shapes, varied=varied))
        except (HidetValueError, HidetIndexError) as error:
            refusal = str(error)
        else:
            return feeds
    raise HidetValueError(f"made-up inputs do not suit the model, so give some with --inputs: {refusal}")


def copied(feeds: Arrays) -> Arrays:
    """For a run that may write over a donated input."""
    return {name: array.copy() for name, array in feeds.items()}


def print_heading(title: str, arguments: Namespace, feeds: Arrays) -> None:
    described = ", ".join(f"{name}: {array.dtype}{list(array.shape)}" for name, array in feeds.items()) or "none"
    print(printable(title))
    print(printable(f"{'inputs' if arguments.inputs else 'made-up inputs'}: {described}"), flush=True)
