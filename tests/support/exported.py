"""C programs on exported models."""

import json
import subprocess

import numpy as np

from hidet_cpu.toolchain import find_compiler
from tests.support.processes import ROOT

EXAMPLE = ROOT / "examples/c/run_model.c"


def link(source, folder, *names, machine=""):
    """A program in `folder`, built strictly against the libraries that were exported there."""
    flags = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror", "-pthread", "-I.", "-L.", "-Wl,-rpath,$ORIGIN"]
    command = [*find_compiler(machine), *flags, source, *(f"-l{name}" for name in names), "-o", "program"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / "program"


def start_example(program, feeds, emulator=()):
    """examples/c/run_model.c on `feeds`, which are in the model's order. It has no environment, so no Python."""
    arguments = []
    for position, array in enumerate(feeds.values()):
        array.tofile(program.with_name(f"input{position}.bin"))
        arguments += ["x".join(map(str, array.shape)), f"input{position}.bin"]
    command = [*emulator, program, "model.weights", *arguments]
    return subprocess.run(command, cwd=program.parent, env={}, capture_output=True, text=True, timeout=600)


def run_example(program, feeds, emulator=()):
    """Its outputs by name, which must be float32."""
    done, outputs = start_example(program, feeds, emulator), {}
    assert done.returncode == 0, done.stderr
    for line in done.stdout.splitlines():
        head, _, file = line.rpartition(" is in ")
        name, _, shape = head.rpartition(" [")
        outputs[name] = np.fromfile(program.with_name(file), np.float32).reshape(json.loads(f"[{shape}"))
    return outputs
