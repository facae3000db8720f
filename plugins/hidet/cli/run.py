"""`hidet run`: compile a model and run it once, from one .npz file to another."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

import numpy as np

import hidet
from hidet.cli.npz import read_npz, write_npz
from hidet_core import Command, HidetValueError
from hidet_core.runtime.replace import check_writable


def parse_shape(text: str) -> tuple[str, tuple[int | str, ...]]:
    """`ids=1x128` or `ids=batch,128`. An "x" parts sizes only beside a digit, since names may hold one."""
    name, _, shape = text.rpartition("=")
    sizes = re.split("," if "," in shape else r"(?<=\d)x|x(?=\d)", shape) if shape else []
    sizes = [size.strip() for size in sizes]
    if not name or not all(size.isdecimal() or size.isidentifier() for size in sizes):
        raise ArgumentTypeError(f"expected NAME=1x128, or NAME=batch,128 to leave a size free, not {text!r}")
    return name, tuple(int(size) if size.isdecimal() else size for size in sizes)


def _configure(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the model's file, such as model.onnx")
    parser.add_argument("--inputs", metavar="IN.npz", type=Path, required=True, help="one array for each input")
    parser.add_argument("-o", "--output", metavar="OUT.npz", type=Path, required=True, help="where the outputs go")
    parser.add_argument(
        "--shape",
        metavar="NAME=1x128",
        type=parse_shape,
        action="append",
        default=[],
        help="build for this shape of an input; a name in place of a number leaves that size free (repeatable)",
    )
    parser.add_argument("--device", default="cpu", help="the back end (default: cpu)")
    parser.add_argument("--arch", help="the instruction set to build for (default: this machine's)")


def _run(arguments: Namespace) -> int:
    shapes: dict[str, tuple[int | str, ...]] = {}
    for name, shape in arguments.shape:
        if shapes.setdefault(name, shape) != shape:
            raise HidetValueError(f"--shape gives {name!r} two shapes: {list(shapes[name])} and {list(shape)}")
    feeds = read_npz(arguments.inputs)
    check_writable(arguments.output)
    for role, source in ("model", Path(arguments.model)), ("inputs", arguments.inputs):
        if source.exists() and arguments.output.exists() and source.samefile(arguments.output):
            raise HidetValueError(f"the outputs would overwrite the {role}, {source}; give -o another file")
    compiled = hidet.compile(arguments.model, device=arguments.device, arch=arguments.arch, shapes=shapes)

    # The file format has no bfloat16, so float32 carries it in both directions.
    for spec in compiled.inputs:
        if spec.dtype is hidet.bfloat16 and spec.name in feeds and feeds[spec.name].dtype == np.float32:
            feeds[spec.name] = feeds[spec.name].astype(spec.dtype.numpy)
    outputs = compiled.run(feeds)
    for spec in compiled.outputs:
        if spec.dtype is hidet.bfloat16:
            outputs[spec.name] = outputs[spec.name].astype(np.float32)

    write_npz(arguments.output, outputs)
    for name, array in outputs.items():
        print(f"{name}: {array.dtype}{list(array.shape)}")
    return 0


RUN = Command("run", "compile a model and run it on the arrays in a .npz file", _configure, _run)
