"""A divergence by quadrature: adaptive on the line, a sum over counts, and each law's own points in space.

Where a law only guesses its density, the sum is taken again with the guess lowered, and the change counts as error.
"""

from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from zakai.errors import InputError
from zakai.laws.divergences.kinds import Kind
from zakai.laws.divergences.views import View, view
from zakai.numerics.elements import lobatto

MOST_POINTS = 2**21


class Found(NamedTuple):
    value: float
    error: float  # an estimate; infinite where the value rests on a guess


def _terms(kind: Kind, p: View, q: View, x: np.ndarray, log_weights: Any, mixed: bool = False) -> np.ndarray:
    """Rows: the integrand, its doubt, p and q, times the weights. With `mixed`, all are divided by p + q."""
    (a, a_slack), (b, b_slack) = p.log(x), q.log(x)
    shift = log_weights - np.logaddexp(a, b) if mixed else log_weights
    # A formula that overflows or underflows where neither law has mass, or a guess, must not make the sum infinite.
    a, b = a + shift, b + shift
    void = ~np.isfinite(a + b) & ~(np.fmax(a - 1e3 * (a_slack > 0), b - 1e3 * (b_slack > 0)) > -600)
    a, b = np.where(void, -np.inf, a), np.where(void, -np.inf, b)
    value = kind.terms(a, b)
    doubt = np.zeros(len(x))
    if not (p.exact and q.exact):
        doubt = np.where(a_slack + b_slack > 0, abs(kind.terms(a - a_slack, b - b_slack) - value), 0)
    return np.stack([value, doubt, np.exp(a), np.exp(b)])


def _found(totals: np.ndarray, error: float, p: View, q: View) -> Found:
    """Mass that the sum missed, or that a law lacks, may have added as much to the divergence."""
    value, doubt, *masses = totals
    if np.isnan(value):
        raise InputError("A law's density is undefined where the other law has mass.")
    if value == np.inf:
        return Found(np.inf, 0.0 if doubt == 0 or (p.exact and q.exact) else np.inf)
    missed = sum(abs(mass - 1) * (1 if law.exact else min(value, 1)) for mass, law in zip(masses, (p, q), strict=True))
    return Found(float(value), float(np.nan_to_num(error + doubt + missed, nan=np.inf)))


def _remainder(sums: np.ndarray, total: np.ndarray) -> tuple[np.ndarray, float]:
    """What lies past the last three of a geometric run of panels, (rows, 3), and its error. A power law is exact."""
    ratios = sums[:, 1:] / sums[:, :-1]
    rest = np.where(ratios < 1 - 1e-6, sums[:, 2:] * ratios / (1 - ratios), np.inf)
    rest = np.where(sums[:, 2:] > 1e-15 * total[:, None], rest, 0)
    return rest[:, 1], float(np.nan_to_num(abs(rest[0, 1] - rest[0, 0]) / (1 - ratios[0, 1])))


def _outwards(knots: np.ndarray, side: int, count: int) -> np.ndarray:
    return knots.mean() + side * (np.ptp(knots) + 1e-300) * 4.0 ** np.arange(count)


def on_line(kind: Kind, p: View, q: View) -> Found:
    """Lobatto panels, split until the highest Legendre terms of the integrand and of both densities are negligible."""
    nodes, weights, _, modal = lobatto(12)
    # Nodes at the very ends see any kink; a hair inside, they see only their own side of a jump.
    nodes, exact = (nodes * (1 - 1e-12) + 1) / 2, p.exact and q.exact

    def integrate(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inner = np.nextafter(left, right)[:, None], np.nextafter(right, left)[:, None]
        x = np.clip(left[:, None] + (right - left)[:, None] * nodes, np.minimum(*inner), np.maximum(*inner))
        terms = _terms(kind, p, q, x.ravel(), np.log(abs(right - left) / 2).repeat(len(nodes))).reshape(4, *x.shape)
        return terms @ weights, abs(terms @ modal[-2:].T).sum(-1)

    left, right, runs = _panels(p, q)
    totals, error, tol = np.zeros(4), 0.0, 1e-10 if exact else 3e-5
    for rounds_left in range(14 if exact else 4, -1, -1):
        sums, errors = integrate(left, right)
        value = totals[0] + sums[0].sum()
        rough = (errors[0] > tol * value + (1e-14 if exact else 1e-10) * value**0.5) | (errors[2:].max(0) > 10 * tol)
        rough &= rounds_left > 0 and rough.sum() < 500 and np.isfinite(value)
        totals, error = totals + sums[:, ~rough].sum(1), error + errors[0, ~rough].sum()
        if not rough.any():
            break
        cuts = left[rough, None] + (right - left)[rough, None] * np.arange(7) / 6
        left, right = cuts[:, :-1].ravel(), cuts[:, 1:].ravel()
    for run in runs:
        rest, doubt = _remainder(integrate(run[-4:-1], run[-3:])[0], totals)
        totals, error = totals + rest, error + doubt
    if any(atoms := [law.atoms() for law in (p, q)]):
        totals += _on_atoms(kind, *(found or (np.zeros((0, 1)), np.zeros(0)) for found in atoms))
    # The formula's support is known even where its mass underflows.
    totals[0] += np.inf if exact and _uncovered(kind, p, q) else 0
    return _found(totals, error, p, q)


def _uncovered(kind: Kind, p: View, q: View) -> bool:
    """Whether a law reaches past the end of the other's support, and the divergence is infinite for that."""
    (a, b), (c, d) = p.ends, q.ends
    return min(p.period, q.period) == np.inf and kind.apart(a < c or b > d, c < a or d > b) == np.inf


def _panels(p: View, q: View) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Left and right ends, and the geometric runs of knots that lead to infinity or to a singular end."""
    knots = np.concatenate([p.knots(), q.knots()])
    knots = knots[np.isfinite(knots)]
    if (period := min(p.period, q.period)) < np.inf:
        if not np.isclose(p.period, q.period, 1e-9, 0):
            raise InputError("One law is on a circle and the other is not on the same circle.")
        knots = knots[0] + np.unique(np.append((knots - knots[0]) % period, np.linspace(0, period, 9)))
        return knots[:-1], knots[1:], []
    ends, runs, gaps = np.array([p.ends, q.ends]), [], []
    for side, inward in enumerate((1, -1)):
        if np.isinf(ends[:, side]).any() and (p.exact and q.exact or p.law.heavy or q.law.heavy):
            runs.append(_outwards(knots, -inward, 200 if p.exact and q.exact else 24))
        for law, end in zip((p, q), ends[:, side], strict=True):
            if np.isfinite(end) and not np.isfinite(law.log(np.array([end]))[0][0]) and (end, inward) not in gaps:
                steps = min(np.ptp(knots), np.ptp(law.ends)) / 2 * 4.0 ** -np.arange(400)
                runs.append(end + inward * steps[: max(4, np.count_nonzero(steps > 1e-12 * abs(end) + 1e-280))])
                gaps.append((end, inward))
    knots = np.unique(np.concatenate([knots, ends[np.isfinite(ends)], *runs]))
    left, right = knots[:-1], knots[1:]
    keep = (left >= ends.min()) & (right <= ends.max())
    for end, inward in gaps:  # `_remainder` stands for what lies between a run and its end
        last = min((run[-1] for run in runs if (run[-1] - end) * inward > 0), key=lambda x: abs(x - end))
        keep &= (right <= min(end, last)) | (left >= max(end, last))
    return left[keep], right[keep], runs


def _on_atoms(kind: Kind, *rules: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    which = np.unique(np.concatenate([x for x, _ in rules]), axis=0, return_inverse=True)[1].ravel()
    parts = zip(np.split(which, [len(rules[0][0])]), rules, strict=True)
    a, b = (np.bincount(part, masses, len(which)).clip(0) for part, (_, masses) in parts)
    return np.array([kind.terms(np.log(a), np.log(b)).sum(), 0, a.sum(), b.sum()])


def on_counts(kind: Kind, p: View, q: View) -> Found:
    """For two discrete laws."""
    mine, theirs = p.atoms(), q.atoms()
    if listed := mine or theirs:
        other = q if mine else p
        if not (mine and theirs):
            # The other law's remaining mass goes to one more atom.
            masses = np.exp(other.log(listed[0] if other.law.size > 1 else listed[0][:, 0])[0])
            rest = 1 - masses.sum()
            elsewhere = np.vstack([listed[0], listed[0].max(0) + 1]), np.append(masses, rest * (rest > 1e-12))
            mine, theirs = (listed, elsewhere) if mine else (elsewhere, listed)
        assert mine and theirs
        found = _found(_on_atoms(kind, mine, theirs), 0.0, p, q)
        return found if p.exact and q.exact or found.value < np.inf else Found(np.inf, np.inf)
    if p.law.size > 1:
        axes = [_counts(view(p.law.marginal(i)), view(q.law.marginal(i)), 0) for i in range(p.law.size)]
        if np.prod([float(len(x)) for x, _, _ in axes]) > MOST_POINTS:
            return Found(0.0, np.inf)
        x, weights = (np.array(list(product(*part))) for part in list(zip(*axes, strict=True))[:2])
        return _found(_terms(kind, p, q, x, np.log(weights).sum(1)).sum(1), 0.0, p, q)
    x, weights, run = _counts(p, q, 20)
    terms = _terms(kind, p, q, x, np.log(weights))
    totals = terms.sum(1)
    rest, error = _remainder(np.stack([terms[:, (x >= a) & (x < b)].sum(1) for a, b in pairwise(run[-4:])], 1), totals)
    totals[0] += np.inf if _uncovered(kind, p, q) else 0
    return _found(totals + rest, error, p, q)


def _counts(p: View, q: View, far: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Whole numbers, how many each stands for, and a geometric run of knots. Only long stretches are sampled."""
    marks = np.concatenate([p.knots(), q.knots(), [0, 1, 16]])
    marks = marks[np.isfinite(marks)]
    run = np.ceil(_outwards(marks, 1, far))
    low, high = min(p.ends[0], q.ends[0]), max(p.ends[1], q.ends[1])
    knots = np.unique(np.clip(np.floor(np.concatenate([marks, marks + 1, run])), np.floor(low), np.floor(high) + 1))
    cuts = np.unique(
        np.concatenate([np.floor(np.linspace(a, b, int(min(b - a, 4096)) + 1)) for a, b in pairwise(knots)])
    )
    # A mixture of points may have atoms that are not whole numbers.
    others = np.unique(marks[marks % 1 > 0]) if far else np.zeros(0)
    return np.append(np.floor((cuts[:-1] + cuts[1:]) / 2), others), np.append(np.diff(cuts), 1 + 0 * others), run


def in_space(kind: Kind, p: View, q: View) -> Found:
    """∫ F = E_p F/(p + q) + E_q F/(p + q), each by its own law's points, which are refined until the sum settles."""
    tol, before, found = 1e-7 if p.exact and q.exact else 3e-3, np.inf, Found(0.0, np.inf)
    for level in range(8):
        x, weights = map(np.concatenate, zip(p.rule(level), q.rule(level), strict=True))
        totals = _terms(kind, p, q, x[weights > 0], np.log(weights[weights > 0]), mixed=True).sum(1)
        change = abs(totals[0] - before)
        found, before = _found(totals, change, p, q), totals[0]
        if not change > tol * before + 1e-3 * tol**2 or x.size > MOST_POINTS / (4 if p.exact and q.exact else 16):
            break
    return found
