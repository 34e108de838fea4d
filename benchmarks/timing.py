"""CPU time of a warm call."""

import time
from statistics import median


def measure(call, repeats):
    """Time call(0), which may compile, then take the median time of call(1) … call(repeats)."""
    seconds, values = [], []
    for k in range(repeats + 1):
        start = time.process_time()
        values.append(float(call(k)))
        seconds.append(time.process_time() - start)
    return {"first": seconds[0], "seconds": median(seconds[1:] or seconds), "values": values}
