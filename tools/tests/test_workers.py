import threading

import pytest

from tools.workers import Workers


def test_jobs_run_side_by_side_and_all_finish():
    both, done = threading.Barrier(2, timeout=60), []
    with Workers(2) as pool:
        pool.start({name: lambda: done.append(both.wait()) for name in "abcd"})
    assert sorted(done) == [0, 0, 1, 1]


def test_a_failure_is_raised_and_stops_the_jobs_after_it(capsys):
    done = []
    jobs = {"first": lambda: done.append(1), "bad": lambda: 1 / 0, "last": lambda: done.append(2)}
    with pytest.raises(ZeroDivisionError), Workers(1) as pool:
        pool.start(jobs)
    assert done == [1]
    assert "bad: FAILED" in capsys.readouterr().out
