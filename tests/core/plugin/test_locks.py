import os
import threading

from hidet_core import fork_safe_lock


def test_a_child_can_take_a_lock_that_another_thread_held_and_keeps_its_own():
    theirs, mine = fork_safe_lock(), fork_safe_lock()
    holder = threading.Thread(target=theirs.acquire)
    holder.start()
    holder.join()
    with mine:
        child = os.fork()
    if child == 0:
        os._exit(0 if theirs.acquire(blocking=False) else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert not theirs.acquire(blocking=False)
