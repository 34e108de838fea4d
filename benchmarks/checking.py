"""How right `check` is where the truth is known, and how long it takes.

    python benchmarks/checking.py [probe] [states] [refinement] [bounds] [budget] [speed]

"eff" is the RMS estimate over the RMS truth, and "miss" the RMS error of the estimate over the same: ideally 1 and 0.
ONLY="mild ekf|well05" picks cases by a pattern, and SETS=3 pools so many data sets.
"""

import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import run  # noqa: F401  # first, since it pins the process to one core

# isort: split
import checking_cases as cases
import numpy as np
from checking_cases import CASES, compare, draw

import zakai as zk
from zakai.diagnostics.divergence import by_row

SETS = int(os.environ.get("SETS", 1))
FILTERS = {"ekf": {"method": "ekf"}, "ukf": {"method": "ukf"}, "projection": {"method": "projection", "degree": 2}}


def skipped(name, kind):
    return not re.search(os.environ.get("ONLY", ""), f"{name} {kind}")


def pairs(name, references, probes=None, **options):
    """Checks of the same data sets, against the grid and by another reference."""
    tables = [draw(name, seed=seed) for seed in range(SETS)]
    return [
        [zk.check(CASES[name], t, reference=r, simulated=0, probes=probes, **options) for t in tables]
        for r in references
    ]


def pooled(checks, field):
    return np.concatenate([getattr(check, field) for check in checks])


def probe():
    """The probe and the scout against the grid, on sets of 1000 rows"""
    names = "mild projection, mild ekf, benes projection, logvol projection, cubic ukf, well05 projection, well15 ekf"
    for name, method in map(str.split, f"{names}, mirror ekf, duffing ekf".split(", ")):
        if skipped(name, method):
            continue
        truth, found = pairs(name, ("grid", "probe"), 1000 if name != "duffing" else 100, **FILTERS[method])
        (eff, miss), (distance, _) = (compare(pooled(found, f), pooled(truth, f)) for f in ("shift", "hellinger"))
        true, said = (np.sqrt(np.mean([check.mean_error**2 for check in checks])) for checks in (truth, found))
        blunt = np.mean(~np.isin(pooled(found, "status"), ("sharp", "not probed")))
        gap = max(abs(a.optimal_loglik - b.optimal_loglik) for a, b in zip(truth, found, strict=True))
        print(
            f"  {name:<8}{method:<11} error {true:.3f}, reported {said:.3f}  eff {eff:.2f}  miss {miss:.2f}  Hellinger "
            f"eff {distance:.2f}  not sharp {blunt:.1%}  loglik off by {gap:.2f}  {truth[0].grade}/{found[0].grade}",
            flush=True,
        )


def states():
    """The EKF on copies of one state, turned so that all are coupled, on 1000 rows"""
    for name, dim in (("mild", 4), ("mild", 6), ("mild", 10), ("well05", 6)):
        if skipped(name, dim):
            continue
        (model, U), (table, means, loglik) = (
            cases.turned(cases.mild if name == "mild" else cases.well, 0.5, dim),
            cases.copies(name, dim),
        )
        found = zk.check(model, table, method="ekf", simulated=0)
        truth = (means @ U.T - found.result.mean) / found.result.sd
        eff, miss = compare(found.shift, truth)
        print(
            f"  {name:<8}{dim:>2} states  error {np.sqrt(np.mean(truth**2)):.4f}, reported {found.mean_error:.4f}  "
            f"eff {eff:.2f}  miss {miss:.2f}  alarms {np.mean(found.status == 'mass missing'):.1%}  loglik error "
            f"{loglik - found.loglik:.2f}, reported {found.optimal_loglik - found.loglik:.2f}  {found.grade}",
            flush=True,
        )


def refinement():
    """A projection filter of higher degree as the reference"""
    for name, degree in (("mild", 2), ("logvol", 2), ("well05", 2), ("well15", 2), ("well05", 4), ("well05", 6)):
        if skipped(name, degree):
            continue
        truth, found = pairs(name, ("grid", "projection"), 0, method="projection", degree=degree)
        eff, miss = compare(pooled(found, "shift"), pooled(truth, "shift"))
        print(f"  {name:<8}degree {degree} against {degree + 2}  eff {eff:.2f}  miss {miss:.2f}", flush=True)


def bounds():
    """The truth over its bound, on 200 random models"""
    for method, options in FILTERS.items():
        seeds = range(list(FILTERS).index(method), 200, len(FILTERS))
        gap, row = np.array([cases.trial(seed, **options) for seed in seeds]).T
        print(f"  {method:<11} a gap: median {np.median(gap):.2f}, most {gap.max():.2f}; a row: most {row.max():.2f}")


def budget():
    """The budget over the κ-weighted KL divergence at 1500 times among 3000 rows"""
    for name, method in map(
        str.split, ("mild projection", "mild ekf", "logvol projection", "well05 ekf", "well15 ekf")
    ):
        if skipped(name, method):
            continue
        table, options = draw(name, 3000), FILTERS[method]
        bound = zk.check(CASES[name], draw(name), simulated=64_000, probes=0, **options).budget
        t = np.append(table["t"], np.random.default_rng(0).uniform(0, table["t"][-1], 1500))
        order = np.argsort(t)
        table = {"t": t[order], "y": np.append(table["y"], np.full(1500, np.nan))[order]}
        p, q = zk.filter(CASES[name], table, method="grid", tol=1e-3), zk.filter(CASES[name], table, **options)
        rows = np.flatnonzero(order >= 3000)
        true = np.average(by_row(p, q, "kl", rows)[0], weights=q.sd[rows, 0] ** -2)
        plain = bound.kl / (1 + 3 * bound.relative_se)
        print(
            f"  {name:<8}{method:<11} {bound.kl:.2g}: {bound.kl / true:.2f}× the truth, {plain / true:.2f}× less 3 se"
        )


def speed():
    """The command on 1000 rows, as a whole process with an empty cache and then again, in CPU seconds"""
    for dim in (1, 10):
        if skipped("states", dim):
            continue
        with tempfile.TemporaryDirectory() as folder:
            model, table = Path(folder, "model.toml"), Path(folder, "data.csv")
            ring = [f"-x{i} - 0.3 * x{i}^3" + f" + 0.3 * x{(i + 1) % dim}" * (dim > 1) for i in range(dim)]
            lines = [f'[states.x{i}]\ndrift = "{b}"\ndiffusion = 1\nprior = "Normal(0, 1)"' for i, b in enumerate(ring)]
            model.write_text(
                "\n".join([*lines, "[observations]", *(f'y{i} = "Normal(x{i}, 0.5)"' for i in range(dim))])
            )
            zk.simulate(zk.load_model(model), until=99.9, every=0.1, substeps=10).save(table)
            command = [sys.executable, "-m", "zakai", "check", model, table, "--method", "ekf", "--json"]
            for label in ("first", "second"):
                start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
                environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
                spent = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start
                print(f"  {dim:>2} state(s), {label:<7}{spent:6.1f} s", flush=True)


if __name__ == "__main__":
    for measure in (probe, states, refinement, bounds, budget, speed):
        if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(f"{measure.__name__}: {measure.__doc__}", flush=True)
            measure()
