"""Plugins that are newer than the core, and plugins that change."""

SCHEDULE = """
from hidet_core import Schedule, hookimpl
from hidet_lang import script
from hidet_ops.activation import SoftmaxTask

def implement(task, target):
    (y,) = task.outputs

    @script
    def kernel():
        y[0, 0], y[0, 1] = 1.0, 0.0
    return kernel

@hookimpl
def register_schedule():
    return [Schedule("mine", "cpu", implement, task=SoftmaxTask)]
"""
PROGRAM = """
import hidet
x = y = hidet.symbol([1, 2])
for _ in range(60):  # enough for the whole build to be cached
    y = hidet.ops.softmax(y)
print(hidet.compile(hidet.trace_from(y, x))(hidet.ones([1, 2])).tolist())
"""


def test_a_plugin_for_a_later_interface_is_refused_by_name(sandbox):
    sandbox.install("later", "HIDET_INTERFACE = 3")
    sandbox.install("unimportable", "from hidet_core import NotYetInvented\nHIDET_INTERFACE: int = 4")
    sandbox.install("vague", "HIDET_INTERFACE = 'new'")
    listing = " ".join(sandbox.hidet("plugins").stdout.split())
    assert "later later_dist 1.2 failed it is written for plugin interface 3, and this has 2; upgrade" in listing
    assert "unimportable_dist 1.2 failed it is written for plugin interface 4" in listing
    assert "vague_dist 1.2 failed its HIDET_INTERFACE must be a number" in listing


def test_editing_a_plugin_never_serves_its_old_kernel(sandbox):
    sandbox.install("edited", "from beside import register_schedule")
    (sandbox.site / "beside.py").write_text(SCHEDULE)
    assert sandbox.script(PROGRAM).stdout == "[[1.0, 0.0]]\n"
    (sandbox.site / "beside.py").write_text(SCHEDULE.replace("1.0", "2.25"))
    assert sandbox.script(PROGRAM).stdout == "[[2.25, 0.0]]\n"
