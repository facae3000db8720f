"""Compiles the kernel while pip builds the wheel."""

import os
import shlex
import subprocess
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileKernel(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compiler = shlex.split(os.environ.get("CC") or "cc")
        subprocess.run(
            [*compiler, "-O2", "-shared", "-fPIC", "biquad.c", "-o", "libbiquad.so"], cwd=self.root, check=True
        )
        build_data.update(pure_python=False, infer_tag=True, force_include={"libbiquad.so": "libbiquad.so"})
