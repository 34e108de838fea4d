"""What `stability` found, in plain text. Every number is labelled as proven or as an estimate."""

import math
import textwrap

import numpy as np

from zakai.display.summary import describe, only_if, printable
from zakai.results.stability import ComparisonData, StabilityData

THEOREMS = {
    "riccati": "exact, from the Riccati equation",
    "published": "κ/2, the published guarantee (Stannat)",
    "convexity": "by the manual's convexity theorem",
}


def summarise_stability(found: StabilityData) -> str:
    facts = _proven(found) + _measured(found)
    if found.priors:
        facts += [("", ""), *_compared("two priors", found.priors)]
    if found.wrong:
        facts += [("", ""), *_compared("wrong model", found.wrong), *_accounts(found.wrong)]
    lines = [
        line
        for label, text in facts
        for line in textwrap.wrap(text, 100, initial_indent=f"{label:<18}", subsequent_indent=" " * 18) or [""]
    ]
    return printable(lines)


def floored(value: float) -> str:
    """Four digits, rounded down: a proven bound must not grow in print."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 3)
    return f"{math.floor(value / unit + 1e-5) * unit:.4g}"


def _proven(found: StabilityData) -> list[tuple[str, str]]:
    proof = found.proof
    if proof.rate is None or proof.theorem is None:
        facts = [("guaranteed rate", f"no conclusion. {proof.failed} The criteria are sufficient, not necessary.")]
    else:
        half = "κ/2, " if proof.theorem == "convexity" and proof.sharper_rate is not None else ""
        facts = [
            (
                "guaranteed rate",
                f"{floored(proof.rate)} per unit of time; proven: {half}{THEOREMS[proof.theorem]}",
            ),
            ("  holds for", f"{proof.priors}"),
        ]
    if proof.sharper_rate:
        sharper = f"{floored(proof.sharper_rate)}: κ/√2, not published, but proven in the manual"
        facts.append(("  sharper rate", sharper))
    if proof.steady:
        sds = np.sqrt(np.diag(proof.steady.covariance).clip(0))
        named = zip(found.model.system.states, sds[:12], strict=False)
        facts.append(("  stationary sd", ", ".join(f"{name} {sd:.4g}" for name, sd in named)))
        if proof.kappa_squared and proof.kappa_squared > 0 and proof.checks["A.1"] == "holds" and proof.continuous:
            facts.append(("  published", f"κ/2 = {floored(proof.kappa_squared**0.5 / 2)}"))
        return facts
    checks = (f"{name}: {text}" for name, text in proof.checks.items() if text != "holds" or name == "A.1")
    return facts + [("" if k else "  hypotheses", text) for k, text in enumerate(checks)]


def _measured(found: StabilityData) -> list[tuple[str, str]]:
    if found.table is None or found.solver is None:
        return [("measured rate", "needs data")]
    facts = [("", ""), ("data", f"{found.table.source}: {describe(found.table)}")]
    rate, error = found.measured_rate, found.measured_error
    if rate is None or error is None:
        return [*facts, ("measured rate", "none: no time passes between the rows, or the state is known throughout")]
    size = f"{rate:.4g} ± {error:.2g}" if error < math.inf else f"at least {rate:.3g}, too fast to follow,"
    whose = f"of the {found.method} filter" + only_if(found.solver.approximate, ", which is approximate")
    if found.forgotten_after:
        fades = f"from row {found.forgotten_after:,} on, under 1% of a small change at the first row is left"
    else:
        fades = "over 1% of a small change at the first row is left at the last"
    return [*facts, ("measured rate", f"{size} per unit of time; an estimate, {whose}"), ("  the prior", fades)]


def _number(value: float) -> str:
    return "unresolved" if math.isnan(value) else f"{value:.3g}"


def _compared(label: str, pair: ComparisonData) -> list[tuple[str, str]]:
    first, second = pair.results
    hellinger, row = pair.hellinger, pair.merged_after
    most, last = _number(np.fmax.reduce(hellinger)), _number(hellinger[-1])
    within = f"within 0.01 from row {row:,} on" if row else "not within 0.01 by the last row"
    return [
        (label, f"Hellinger distance up to {most}, at last {last}; {within}"),
        ("  log-likelihood", f"{first.loglik:.8g} against {second.loglik:.8g}"),
    ]


def _accounts(pair: ComparisonData) -> list[tuple[str, str]]:
    accounts, (true, wrong) = pair.accounts, pair.results
    if accounts is None:
        return [("  bounds", f"none, as {pair.note}")]
    supplied, dissipated, error = (
        _number(np.nansum(a)) for a in (accounts.supplied, accounts.dissipated, accounts.error)
    )
    unknown = np.isnan(accounts.supplied + accounts.dissipated).sum()
    left = f", leaving out {unknown} gaps where a law's slope is not resolved" if unknown else ""
    spent = pair.kl[np.roll(true.table.rows.starts_series, -1)].sum() + true.loglik - wrong.loglik
    return [
        ("  KL(true‖wrong)", f"at last {_number(pair.kl[-1])}"),
        ("  between rows", f"the wrong coefficients supplied {supplied} and the noise dissipated {dissipated}{left}"),
        (
            "  additive bound",
            f"{_number(pair.total_bound)} (time-step error {error}) on the last KL plus the log-likelihood lost, here "
            f"{_number(spent)}. It is proven on average over data from the first model, not for each table",
        ),
    ]
