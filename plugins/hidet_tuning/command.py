"""`hidet tuning`: carry tuning records from one cache to another, in one file."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Sequence

from hidet_core.runtime import Kind, PathLike, reading, writing
from hidet_tuning.records import all_documents, read_record, record_of, write_record

RECORDS_FILE = Kind("tuning export", 1, "`hidet tuning merge`")


def export_records(path: PathLike) -> int:
    """Returns how many there were."""
    documents = [{name: each[name] for name in ("about", "key", "result", "cost")} for each in all_documents()]
    with writing(path, RECORDS_FILE) as archive:
        archive.content = {"records": documents}
    return len(documents)


def merge_records(paths: Sequence[PathLike]) -> Counter[str]:
    """Counts the records that were "new", "replaced" or "known". Nothing is written unless every file is sound.

    The last result for a key wins: a search follows its earlier results, so it is repeated only from all of its own.
    """
    incoming, counts = [], Counter(new=0, replaced=0, known=0)
    for path in paths:
        with reading(path, RECORDS_FILE) as archive:
            incoming += [({**each["key"]}, str(each["about"]), record_of(each)) for each in archive.content["records"]]
    for key, about, record in incoming:
        if (old := read_record(key)) != record:
            write_record(key, about, record)
        counts["new" if old is None else "known" if old == record else "replaced"] += 1
    return counts


def configure(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    export = actions.add_parser("export", help="write all of the cache's tuning records to one file")
    export.add_argument("file", metavar="FILE")
    merge = actions.add_parser("merge", help="add such files to the cache; where results differ, the last one wins")
    merge.add_argument("files", metavar="FILE", nargs="+")


def run(arguments: Namespace) -> int:
    if arguments.action == "export":
        total = export_records(arguments.file)
        print(f"wrote {total} record{'s' * (total != 1)} to {arguments.file}")
    else:
        total = (counts := merge_records(arguments.files)).total()
        print(f"merged {total} record{'s' * (total != 1)}: {', '.join(f'{n} {kind}' for kind, n in counts.items())}")
    return 0
