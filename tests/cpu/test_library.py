import gc
import os
from pathlib import Path

import numpy as np
import pytest

import hidet


def loaded():
    gc.collect()
    return {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:hidet" in line}


def built(length):
    return hidet.compile(hidet.trace_from(hidet.symbol([length]) * 3))


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="reads Linux's list of mappings")
def test_code_is_loaded_once_and_unloaded_with_its_last_user():
    built(1)  # the runtime stays
    before, x, y = loaded(), np.ones(1013, np.float32), np.zeros(1013, np.float32)
    first, second = built(1013), built(1013)
    [code] = loaded() - before

    module, task = first.graph_module, second.compiled_tasks[0]
    module(x, y), task(x)
    del first, second
    module(x * 2, y)
    del module
    assert (y[0], task(x).numpy()[0], code in loaded()) == (6, 3, True)
    del task
    assert code not in loaded()
    assert built(1013)(x).numpy()[0] == 3


def test_a_graph_survives_the_loss_of_its_cache(tmp_path):
    with hidet.option.context():
        hidet.option.cache_dir(str(tmp_path))
        compiled = built(1019)
    libraries = list(tmp_path.rglob("*.so"))
    for library in libraries:
        library.write_bytes(b"")
    assert libraries and compiled(np.ones(1019, np.float32)).numpy()[0] == 3
