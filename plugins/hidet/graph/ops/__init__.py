"""The operators, also known as `hidet.ops`. Their classes are in submodules, such as `matmul.MatmulOp`."""

import sys

import hidet_ops
from hidet._names import publish
from hidet.graph.ops import utils
from hidet_ops import *


def _publish_modules() -> None:
    """Importing a real submodule `matmul` would overwrite the function `matmul`; importing a published one does not."""
    package = sys.modules[__name__]
    publish(package, "hidet.ops")
    publish(utils, "hidet.ops.utils")
    for qualified, module in list(sys.modules.items()):
        parent, _, name = qualified.partition(".")
        if (
            parent == hidet_ops.__name__
            and name.isidentifier()
            and name not in ("plugin", "nn")
            and not name.startswith("_")
        ):
            publish(module, f"{__name__}.{name}", f"hidet.ops.{name}")
            vars(package).setdefault(name, module)


_publish_modules()
