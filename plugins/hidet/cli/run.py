"""`hidet run`: run a model once, from one .npz file to another."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

from hidet.cli.building import add_model, add_threads, obtain
from hidet.cli.inputs import carried
from hidet.cli.npz import read_npz, write_npz
from hidet.cli.overwrite import will_write
from hidet.cli.text import printable
from hidet_core import Command
from hidet_core.ir import bfloat16


def _configure(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--inputs", metavar="IN.npz", type=Path, required=True, help="one array for each input")
    parser.add_argument("-o", "--output", metavar="OUT.npz", type=Path, required=True, help="where the outputs go")
    add_threads(parser)


def _run(arguments: Namespace) -> int:
    feeds = read_npz(arguments.inputs)
    will_write(arguments.output)
    compiled = obtain(arguments)
    outputs = compiled.run(carried(feeds, compiled.inputs))
    for spec in compiled.outputs:
        if spec.dtype is bfloat16:
            outputs[spec.name] = outputs[spec.name].astype(np.float32)

    write_npz(arguments.output, outputs)
    for name, array in outputs.items():
        print(f"{printable(name)}: {array.dtype}{list(array.shape)}")
    return 0


RUN = Command("run", "run a model or a saved file on the arrays in a .npz file", _configure, _run)
