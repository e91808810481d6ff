"""Medians of wall-clock times, and the search for each side's fastest way to a goal."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple


class Timing(NamedTuple):
    seconds: float
    result: Any


def once(work: Callable[[], Any]) -> Timing:
    started = time.perf_counter()
    result = work()
    return Timing(time.perf_counter() - started, result)


def median(work: Callable[[], Any]) -> Timing:
    """Time five runs; three if the first takes over 2 s, and only that one if over 15 s."""
    gc.collect()
    first = once(work)
    more = 4 if first.seconds < 2 else 2 if first.seconds < 15 else 0
    times = [first.seconds, *(once(work).seconds for _ in range(more))]
    return Timing(statistics.median(times), first.result)


def warm_median(work: Callable[[], Any]) -> Timing:
    """`median`, after a run that loads or compiles our kernels. No result is kept from it."""
    work()
    return median(work)


def finishing(work: Callable[[], Any], device: Any) -> Callable[[], Any]:
    """Return the work with a wait for a torch device, which may still be busy with it."""
    import torch

    def finished() -> Any:
        result = work()
        torch.get_device_module(device).synchronize(device)
        return result

    return finished


class Finish(NamedTuple):
    name: str
    effort: float
    seconds: float


def fastest(
    contenders: Mapping[str, Callable[[Any], Any]],
    efforts: Iterable[float],
    reached: Callable[[Any], bool],
) -> Finish:
    """Give each contender the least effort that reaches the goal, and time the quickest again.

    An effort is a tolerance or a number of epochs. A contender is given up once it is behind.
    """
    best = None
    for name, fit in contenders.items():
        for effort in efforts:
            run = once(partial(fit, effort))
            if best and run.seconds > best.seconds:
                break
            if reached(run.result):
                best = Finish(name, effort, run.seconds)
                break
    if best is None:
        raise RuntimeError(f"None of {', '.join(contenders)} reached the goal.")
    return best._replace(seconds=median(partial(contenders[best.name], best.effort)).seconds)
