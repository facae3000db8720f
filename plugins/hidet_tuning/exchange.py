"""A cache's tuning records as one file, for other machines."""

from collections.abc import Sequence

from hidet_core.runtime.archive import Kind, reading, writing
from hidet_core.runtime.replace import PathLike
from hidet_tuning.records import Record, all_documents, read_record, record_of, write_record

RECORDS_FILE = Kind("tuning export", 1, "`hidet tuning merge`")


def export_records(path: PathLike) -> int:
    """Gives their number."""
    documents = [{name: each[name] for name in ("about", "key", "result", "cost")} for each in all_documents()]
    with writing(path, RECORDS_FILE) as archive:
        archive.content = {"records": documents}
    return len(documents)


def merge_records(paths: Sequence[PathLike]) -> dict[str, int]:
    """Gives the numbers of records that were new, that replaced another result, and that were known.

    The last result wins. A search goes where its earlier results lead it, so it is repeated only from all of its own.
    Nothing is written unless every file is sound.
    """
    incoming: list[tuple[dict[str, object], str, Record]] = []
    for path in paths:
        with reading(path, RECORDS_FILE) as archive:
            incoming += [({**each["key"]}, str(each["about"]), record_of(each)) for each in archive.content["records"]]
    counts = dict.fromkeys(["new", "replaced", "known"], 0)
    for key, about, record in incoming:
        if (old := read_record(key)) != record:
            write_record(key, about, record)
        counts["new" if old is None else "known" if old == record else "replaced"] += 1
    return counts
