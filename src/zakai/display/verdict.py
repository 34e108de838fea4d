"""A check in one line, and in a few."""

import math

import numpy as np

from zakai.display.summary import aligned, describe, labelled, only_if, paragraph, printable, to_error
from zakai.results.check import CONDITIONS, CheckData, spread_of


def verdict(check: CheckData) -> str:
    """The grade, the evidence, and what to use."""
    result, method = check.result, check.method
    small = check.mean_error < check.resolution
    off = f"its means are off by {only_if(small, 'under ')}{max(check.mean_error, check.resolution):.2g} sd"
    worst = np.nan_to_num(abs(check.shift)).max(1)
    if check.grade == "close" and worst.max() > 0.5:
        off += f" (but by {worst.max():.2g} at row {result.table.numbers[worst.argmax()]})"
    if math.isfinite(check.loglik_error):
        noise = 2 * np.nan_to_num(check.optimal_loglik_error)
        off += f" and its log-likelihood by {only_if(check.loglik_error < noise, 'under ')}"
        off += f"{max(check.loglik_error, noise):.{2 if check.loglik_error < 99 else 3}g}"
    better = check.against.better
    lost = check.lost_rows
    if lost.size:
        first = result.table.numbers[lost[0]]
        where = f"{lost.size:,} of {len(check.status):,} rows, first at row {first}"
        return f"Lost: {method} drops a mode or a tail on {where}; {off}. Use {better}."
    if check.grade == "poor":
        shape = "" if check.mean_error > 0.1 else "the law has another shape than it can hold, although "
        return f"Poor: {method} is far from optimal: {shape}{off}. Use {better}."
    if check.grade == "unresolved":
        reference = f"the {check.reference} filter" if check.against.title else "the scout"
        more = check.against.if_unresolved
        return f"Unresolved: {reference} is too inexact here to vouch for {method}, or to rule out a lost mode. {more}"
    biased = check.loglik_error > max(1, 2 * np.nan_to_num(check.optimal_loglik_error))
    advice = f"Keep it for the states; to compare likelihoods use {better}." if biased else "Keep it."
    how = "is optimal" if check.grade == "exact" else "is nearly optimal"
    return f"{check.grade.capitalize()}: {method} {how}: {off}. {advice}"


def summarise_check(check: CheckData) -> str:
    """The verdict, the estimates, and the bounds with their conditions."""
    table = check.result.table
    kinds, counts = np.unique(check.status.astype(str), return_counts=True)
    optimal = to_error(check.optimal_loglik, max(np.nan_to_num(check.optimal_loglik_error), 1e-3))
    facts = {
        "data": f"{table.source}: {describe(table)}",
        "method": check.method,
        "reference": f"{check.reference} ({', '.join(f'{n:,} {kind}' for kind, n in zip(kinds, counts, strict=True))})",
        "log-likelihood": f"{check.loglik:.3f}  (optimal: {optimal})",
    }
    estimates = [
        ("error of the mean, in sds (RMS)", check.mean_error),
        ("Hellinger distance, of at most 1.41 (RMS)", check.hellinger_error),
        ("error of the log-likelihood", check.loglik_error),
    ]
    lines = [*labelled(facts), verdict(check), "", "Estimates, on these data:"]
    lines += aligned([(name, f"{value:.3g}".replace("nan", "unknown")) for name, value in estimates])
    lines += ["", "Proven bounds:"]

    def spans(values: np.ndarray) -> str:
        if (span := spread_of(values)) is None:
            return "none"
        some = f", on {span['rows']:,} rows" if span["rows"] < len(table) else ""
        return f"median {span['median']:.3g}, at most {span['max']:.3g}{some}"

    steps = spread_of(check.time_step_error)
    stepping = f" (these moved a moment by up to {steps['max']:.1g} sd)" if steps else ""
    lines += [f"  Hellinger distance added by a gap: {spans(check.hellinger_bound)}"]
    lines += [f"    {CONDITIONS['hellinger_bound']}{stepping}"]
    lines += [
        f"  factor on an inherited error at a row: {spans(check.bayes_factor)}",
        f"    {CONDITIONS['bayes_factor']}",
    ]
    if (budget := check.budget) is None:
        lines += [f"  budget: none, as {check.no_budget}"]
    else:
        kl = "" if budget.kl is None else f"KL divergence {budget.kl:.2g}, and "
        lines += [f"  budget over the first {budget.rows:,} rows: {kl}log-likelihood {budget.loglik_loss:.2g} a row"]
        lines += [f"    {CONDITIONS['budget']}"]
    return printable(lines + paragraph(check.notes))
