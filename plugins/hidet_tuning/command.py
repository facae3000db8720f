"""`hidet tuning`: carry tuning records from one cache to another."""

from argparse import ArgumentParser, Namespace

from hidet_core import Command
from hidet_tuning.exchange import export_records, merge_records


def _configure(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    export = actions.add_parser("export", help="write all of the cache's tuning records to one file")
    export.add_argument("file", metavar="FILE")
    merge = actions.add_parser("merge", help="add such files to the cache; where results differ, the last one wins")
    merge.add_argument("files", metavar="FILE", nargs="+")


def _records(count: int) -> str:
    return f"{count} record{'s' * (count != 1)}"


def _run(arguments: Namespace) -> int:
    if arguments.action == "export":
        print(f"wrote {_records(export_records(arguments.file))} to {arguments.file}")
    else:
        counts = merge_records(arguments.files)
        parts = ", ".join(f"{count} {kind}" for kind, count in counts.items())
        print(f"merged {_records(sum(counts.values()))}: {parts}")
    return 0


TUNING = Command("tuning", "export the tuning records, or merge those of other machines", _configure, _run)
