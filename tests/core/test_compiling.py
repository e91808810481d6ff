"""Compiling is announced once, and is left out of a run's times."""

import itertools

import numba

from textclf_torch._core import compiling
from textclf_torch._kernels import threads


def test_the_clock_stops_while_numba_compiles(monkeypatch):
    assert threads.TIMER is compiling.TIMER
    ticks, announced = itertools.count(step=100), []
    with compiling.announcing_compilation(lambda: announced.append(True)):
        with monkeypatch.context() as patch:
            patch.setattr(compiling, "time", type("Time", (), {"perf_counter": ticks.__next__}))
            for number in 1, 2:
                assert numba.njit(lambda x: x + 1)(number) == number + 1
            # Each compilation read the time twice, and so took 100 of the 400 seconds.
            assert compiling.clock() == 200
        compiling.TIMER.seconds = 0.0
    assert announced == [True]
