"""Run the grid on generated problems with known answers, and count how often it is right.

python benchmarks/trust.py [FIRST_SEED] [CASES]
"""

import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from closed_forms import assert_within  # noqa: E402
from generated import case  # noqa: E402

import zakai as zk  # noqa: E402


def judge(seed):
    model, data, tol, truth = case(seed)
    try:
        result = zk.filter(model, data, tol=tol)
    except zk.AccuracyError as error:
        return "refused", str(error)
    detail = f"error {abs(result.loglik - truth[0]):.1e}, estimate {result.loglik_error:.1e}"
    try:
        assert_within(result, truth, tol, slack=3e-8)
    except AssertionError:
        return "WRONG", detail
    return "right", detail


if __name__ == "__main__":
    first, count = map(int, [*sys.argv[1:], *("1000", "200")[len(sys.argv) - 1 :]])
    verdicts = Counter()
    for seed in range(first, first + count):
        start = time.process_time()
        verdict, detail = judge(seed)
        verdicts[verdict] += 1
        print(f"{seed:6}  {verdict:8}{time.process_time() - start:6.1f} s  {detail}", flush=True)
    print(dict(verdicts))
    sys.exit(verdicts["WRONG"] > 0)
