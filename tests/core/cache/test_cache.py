from concurrent.futures import ThreadPoolExecutor

import pytest

from hidet_core import BuildError, cached, option


@pytest.fixture
def entry(tmp_path):
    def entry(*key):
        def fill(folder):
            entry.fills += 1
            (folder / "file").write_text(" ".join(key))

        with option.context():
            option.cache_dir(tmp_path / "cache")
            return cached("things", key, fill)

    entry.fills = 0
    return entry


def test_the_key_decides(entry):
    assert entry("a", "b") == entry("a", "b") != entry("ab")
    assert entry.fills == 2


@pytest.mark.parametrize("name", ["file", "checksums.json"])
@pytest.mark.parametrize("damage", [lambda path: path.write_text("x"), lambda path: path.unlink()])
def test_a_damaged_entry_is_a_miss(entry, name, damage):
    damage(entry("a") / name)
    assert (entry("a") / "file").read_text() == "a"
    assert entry.fills == 2


def test_racing_writers_agree_and_leave_nothing_behind(entry):
    with ThreadPoolExecutor(8) as writers:
        (folder,) = set(writers.map(lambda _: entry("a"), range(32)))
    assert list(folder.parent.iterdir()) == [folder]


def test_an_interrupted_build_publishes_nothing(tmp_path):
    def fill(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with option.context(), pytest.raises(KeyboardInterrupt):
        option.cache_dir(tmp_path)
        cached("things", ["a"], fill)
    assert not list(tmp_path.rglob("half"))


def test_a_cache_that_cannot_be_written_says_what_to_do(entry, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(BuildError, match=r"cannot write to the kernel cache.*HIDET_CACHE_DIR"):
        entry("a")
