import os

import numpy as np
import pytest

from hidet import HidetValueError
from hidet.cli.npz import read_npz, write_npz
from hidet_core.runtime.replace import check_writable

NAMES = ["file", "allow_pickle", "/model/Add:0", "../up", "a\\b", "y", "y.npy", "na\xefve output", "0"]


def test_any_name_survives_for_numpy_and_for_us(tmp_path):
    arrays = {name: np.full(number, number) for number, name in enumerate(NAMES)} | {"scalar": np.array(1.5)}
    write_npz(tmp_path / "out", arrays)
    assert os.listdir(tmp_path) == ["out"]
    with np.load(tmp_path / "out") as loaded:
        for found in loaded, read_npz(tmp_path / "out"):
            assert list(found) == list(arrays)
            for name, array in arrays.items():
                np.testing.assert_array_equal(found[name], array, strict=True)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "out.npz").write_text("old")
    with pytest.raises(HidetValueError, match="NUL"):
        write_npz(tmp_path / "out.npz", {"a": np.ones(2), "b\0c": np.ones(2)})
    assert os.listdir(tmp_path) == ["out.npz"]
    assert (tmp_path / "out.npz").read_text() == "old"


def test_a_link_is_followed(tmp_path):
    (tmp_path / "link.npz").symlink_to("real.npz")
    write_npz(tmp_path / "link.npz", {"a": np.ones(2)})
    assert list(read_npz(tmp_path / "real.npz")) == ["a"]


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in tmp_path / "pipe", tmp_path:
        with pytest.raises(HidetValueError, match="not a regular file"):
            check_writable(path)


def test_pickled_objects_are_refused(tmp_path):
    np.savez(tmp_path / "in.npz", ids=np.array([{}], dtype=object))
    with pytest.raises(HidetValueError, match=r"'ids' in .* is not an intact array of numbers"):
        read_npz(tmp_path / "in.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damage_anywhere_is_an_error_or_harmless(tmp_path, save):
    x = np.arange(6.0)
    save(tmp_path / "in.npz", x=x)
    whole = (tmp_path / "in.npz").read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 0xFF]) + whole[i + 1 :] for i in range(len(whole))]
    for data in [*flipped, *(whole[:i] for i in range(0, len(whole), 7))]:
        (tmp_path / "in.npz").write_bytes(data)
        try:
            arrays = read_npz(tmp_path / "in.npz")
        except HidetValueError as error:
            assert "in.npz" in str(error)
        else:
            np.testing.assert_array_equal(arrays["x"], x)
