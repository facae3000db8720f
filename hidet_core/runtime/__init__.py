"""The back-end interface: `Plan`, its `Step`s and its `program`, the executor that runs them, and the saved file.

The exports are for back ends, and for plugins that make plans or saved files of their own. A user needs none of them.
"""

from hidet_core.runtime import program
from hidet_core.runtime.archive import ArchiveReader, ArchiveWriter, Kind, reading, writing
from hidet_core.runtime.arguments import listed, shared
from hidet_core.runtime.compiled_graph import GRAPH_FILE, read_graph, write_graph
from hidet_core.runtime.dispatch import Dispatcher
from hidet_core.runtime.encoding import Encoder
from hidet_core.runtime.executor import Executor
from hidet_core.runtime.identify import saved_kind
from hidet_core.runtime.outline import OutlineNode, read_outline
from hidet_core.runtime.plan import Alternative, Declined, Launcher, Library, Plan, Step, bucket_of
from hidet_core.runtime.replace import PathLike, as_path, check_writable, replacing, temporary_folder
from hidet_core.runtime.signature import Signature, name_sources
from hidet_core.runtime.timing import measure
from hidet_core.runtime.variant import Variant, binary_of, read_variant, write_variant
from hidet_core.runtime.views import GraphView
from hidet_core.tensor.storage import ALIGNMENT

__all__ = [
    "ALIGNMENT",
    "GRAPH_FILE",
    "Alternative",
    "ArchiveReader",
    "ArchiveWriter",
    "Declined",
    "Dispatcher",
    "Encoder",
    "Executor",
    "GraphView",
    "Kind",
    "Launcher",
    "Library",
    "OutlineNode",
    "PathLike",
    "Plan",
    "Signature",
    "Step",
    "Variant",
    "as_path",
    "binary_of",
    "bucket_of",
    "check_writable",
    "listed",
    "measure",
    "name_sources",
    "program",
    "read_graph",
    "read_outline",
    "read_variant",
    "reading",
    "replacing",
    "saved_kind",
    "shared",
    "temporary_folder",
    "write_graph",
    "write_variant",
    "writing",
]
