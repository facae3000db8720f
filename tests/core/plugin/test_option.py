import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from hidet_core import HidetError, option

pytestmark = pytest.mark.usefixtures("blank")


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_every_thread_sees_a_change_made_outside_a_context():
    in_another_thread(option.num_threads, 7)
    assert option.get_num_threads() == 7
    assert in_another_thread(option.get_num_threads) == 7


def test_a_context_is_private_to_its_thread():
    option.num_threads(7)
    with option.context():
        option.num_threads(8)
        assert in_another_thread(option.get_num_threads) == 7
        in_another_thread(option.num_threads, 9)
        assert option.get_num_threads() == 8
    assert option.get_num_threads() == 9


def test_contexts_nest_and_unwind_on_an_exception():
    with option.context():
        option.num_threads(5)
        with pytest.raises(KeyError), option.context():
            assert option.get_num_threads() == 5
            option.num_threads(6)
            option.parallel_build(False)
            raise KeyError
        assert (option.get_num_threads(), option.get_parallel_build()) == (5, True)


def test_tasks_that_start_in_one_context_do_not_share_changes():
    async def task(threads):
        option.num_threads(threads)
        await asyncio.sleep(0)
        return option.get_num_threads()

    async def both():
        return await asyncio.gather(task(3), task(4))

    with option.context():
        assert asyncio.run(both()) == [3, 4]


def test_the_cache_stays_put_when_the_working_directory_changes(blank, monkeypatch):
    option.cache_dir("kernels")
    monkeypatch.chdir(blank)
    assert option.get_cache_dir() == str(blank / "work/kernels")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_threads", 0),
        ("num_threads", 2.0),
        ("cache_dir", ""),
        ("parallel_build", "no"),
        ("search_space", 5),
        ("tuning_budget", 0),
        ("tuning_budget", float("nan")),
        ("tuning_budget", "1m"),
    ],
)
def test_a_bad_value_raises_and_changes_nothing(name, value):
    before = getattr(option, f"get_{name}")()
    with pytest.raises(HidetError, match=f"hidet.option.{name}"):
        getattr(option, name)(value)
    assert getattr(option, f"get_{name}")() == before
