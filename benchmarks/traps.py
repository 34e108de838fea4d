"""Filter adversarial problems with default options, and count the wrong answers and the refusals.

python benchmarks/traps.py [--families beam,wells] [--states 1,2] [--seeds 0:300] [--method particle]
"""

import argparse
import gc
import sys
import time
from collections import Counter
from itertools import groupby
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from adversarial import FAMILIES, case, errors, model_of  # noqa: E402

import zakai as zk  # noqa: E402


def judge(name, dim, seed, method):
    """Right meets the default aim, short reports a larger error that holds, and wrong is off by more than it says."""
    model, data, aim, truth = case(name, dim, seed)
    start = time.process_time()
    try:
        result = zk.filter(model, data, method=method)
    except zk.AccuracyError as error:
        return "refused", time.process_time() - start, str(error)
    found, claimed = errors(result, truth), (result.loglik_error, result.moment_error)
    aim, spread = (0.05, 4) if result.method == "particle" else (aim, 1)
    allowed = spread * claimed[0] + 1e-12 * abs(truth[0]), spread * max(claimed[1], aim)
    wrong = any(not off <= most + FAMILIES[name].slack for off, most in zip(found, allowed, strict=True))
    verdict = "WRONG" if wrong else "short" if max(claimed) > 1.01 * aim else "right"
    detail = "{}: off by {:.1e} and {:.1e} sd, claimed {:.1e} and {:.1e}".format(result.method, *found, *claimed)
    return verdict, time.process_time() - start, detail


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", default=",".join(FAMILIES))
    parser.add_argument("--states", default="1,1,1,1,2")
    parser.add_argument("--seeds", default="0:300")
    parser.add_argument("--method", default="auto")
    asked = parser.parse_args()
    names, dims, verdicts = asked.families.split(","), asked.states.split(","), Counter()
    seeds = range(*map(int, asked.seeds.split(":")))
    cases = sorted((int(dims[seed // len(names) % len(dims)]), names[seed % len(names)], seed) for seed in seeds)
    for (dim, name), own in groupby(cases, lambda case: case[:2]):
        for _, _, seed in own:
            verdict, seconds, detail = judge(name, dim, seed, asked.method)
            verdicts[verdict] += 1
            print(f"{seed:5} {name:9}{dim} {verdict:8}{seconds:6.1f} s  {detail}", flush=True)
        model_of.cache_clear()  # and with the model, its programs
        gc.collect()
    print(dict(verdicts))
    sys.exit(verdicts["WRONG"] > 0)
