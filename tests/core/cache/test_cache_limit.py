"""The cap, and `hidet cache`."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from hidet.cli import main
from hidet_core import HidetValueError, cached, option
from hidet_core.cache.eviction import entries, prune
from hidet_core.cache.store import release_entries
from hidet_tuning import records
from hidet_tuning.trial import Result

BUILDER = """
import sys, hidet_core
def fill(folder):
    (folder / "file").write_text("whole")
    print(flush=True), input()
held = hidet_core.cached("things", ["held"], lambda folder: (folder / "file").write_text("held"))
built = hidet_core.cached("things", ["built"], fill)
assert [(folder / "file").read_text() for folder in (held, built)] == ["held", "whole"]
"""


@pytest.fixture(autouse=True)
def root(tmp_path):
    with option.context():
        option.cache_dir(tmp_path)
        yield tmp_path


def entry(name, used=None):
    """10,000 bytes that no process holds."""
    folder = cached("things", [name], lambda folder: (folder / name).write_bytes(bytes(10_000)))
    release_entries()
    if used is not None:
        os.utime(folder, (used, used))
    return folder


def kept(root):
    return {file.name for file in root.glob("v1/things/*/*")} - {"checksums.json"}


def test_the_least_recently_used_go_first(root):
    option.cache_limit("31K")
    for used, name in enumerate("abc"):
        entry(name, used)
    entry("a")
    entry("d")
    assert kept(root) == {"a", "c", "d"}


def test_what_was_just_built_stays_even_if_it_cannot_fit(root):
    option.cache_limit(0)
    entry("a"), entry("b")
    assert kept(root) == {"b"}


@pytest.mark.parametrize(("size", "nbytes"), [(7, 7), ("500M", 500 << 20), ("1.5 GiB", 3 << 29), ("2kb", 2048)])
def test_sizes(size, nbytes):
    option.cache_limit(size)
    assert option.get_cache_limit() == nbytes


@pytest.mark.parametrize("size", [-1, True, "lots", "", None])
def test_a_wrong_size(size):
    with pytest.raises(HidetValueError, match="cache_limit must be a number of bytes"):
        option.cache_limit(size)


def test_the_command(root, capsys):
    for used, name in enumerate("abc"):
        entry(name, used)
    assert main(["cache"]) == 0
    assert "things 3 entries 29.5 KiB" in " ".join(capsys.readouterr().out.split())
    assert main(["cache", "prune"]) == 0 and kept(root) == {"a", "b", "c"}
    assert main(["cache", "prune", "--to", "20K"]) == 0 and kept(root) == {"b", "c"}
    assert main(["cache", "prune", "--to", "some"]) == 1
    assert main(["cache", "clear"]) == 0 and kept(root) == set()
    assert capsys.readouterr().out.endswith("removed 2 entries (19.7 KiB); kept 0 entries (0 B)\n")


def test_tuning_records_outlast_pruning_but_not_clearing(root, capsys):
    records.write_record({"a": 1}, "", records.Record(Result(), 1.0))
    (stranger := root / "tuning" / f"{'0' * 32}.json").write_text("[]")
    assert main(["cache", "prune", "--to", "0"]) == main(["cache", "size"]) == 0
    assert "tuning records 1 entry" in " ".join(capsys.readouterr().out.split())
    assert main(["cache", "clear"]) == 0
    assert list(root.glob("tuning/*.json")) == [stranger]


def test_only_what_the_cache_wrote_is_removed(root, tmp_path_factory):
    digest, elsewhere = "0123456789abcdef" * 2, tmp_path_factory.mktemp("elsewhere")
    names = [
        "notes.txt",
        "v1/notes.txt",
        "v1/things/notes.txt",
        "v1/things/.draft-of-my-novel/text",
        f"v1/things/{digest}/text",
    ]
    names += [
        f"v1/other/{digest}/checksums.json",
        f"v2/things/{digest}/checksums.json",
        "v1/things/short/checksums.json",
    ]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text('{"mine": 1}' if "other" in name else "{}")
    (root / "v1/things" / ("f" * 32)).symlink_to(entry("linked").rename(elsewhere / "entry"))
    before = set(root.rglob("*"))
    entry("a")
    assert main(["cache", "clear"]) == 0
    assert set(root.rglob("*")) == before and (elsewhere / "entry/linked").exists()


@pytest.mark.parametrize("killed", [False, True])
def test_a_living_builder_keeps_what_it_uses_and_a_dead_ones_temporary_entry_is_swept(root, killed):
    env = os.environ | {"HIDET_CACHE_DIR": str(root)}
    with subprocess.Popen(
        [sys.executable, "-c", BUILDER], env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        assert main(["cache", "clear"]) == 0
        assert sorted(each.is_temporary for each in entries(root)) == [False, True]
        if killed:
            other.kill()
        other.communicate(b"\n")
    assert (other.returncode != 0) == killed
    entry("next")
    assert [each.is_temporary for each in entries(root)] == [False] * (2 if killed else 3)


def test_where_there_are_no_locks_only_old_entries_go(root):
    with mock.patch("fcntl.flock", side_effect=OSError(37, "No locks available")):
        entry("old", used=0), entry("new")
        prune(root, 0)
    assert kept(root) == {"new"}
