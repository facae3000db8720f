from itertools import count

from hidet_tuning import interleaved


def test_a_steady_drift_falls_on_all_subjects_alike():
    clock = count()
    assert interleaved(lambda subject: next(clock), "abc", 4) == [[0, 5, 6, 11], [1, 4, 7, 10], [2, 3, 8, 9]]
