"""How far a particle run's own error holds on rows, or at parameters, that its planner never saw.

The planner takes a small error on the run's word, and measures a large one from copies (`engine.trials`). Whoever uses
its plan further scales the run's word by what the copies showed, and asks the planner again once that has grown.
"""

from typing import NamedTuple

import numpy as np

from zakai.engine.plan import Plan
from zakai.engine.trials import SOUND, Noise, Sampled
from zakai.model.system import Values

GROWTH = 1.5
"""A variance that copies have confirmed may grow by this factor."""


class Trust(NamedTuple):
    factor: Noise = Noise(1.0, 1.0)  # by which the run's own noise is too small
    most: Noise = SOUND  # of its own noise, beyond which copies are needed

    @classmethod
    def of(cls, plan: Plan, params: Values) -> "Trust":
        """For the run that gives the plan's log-likelihood."""
        if not isinstance(plan, Sampled) or not plan.least.variance:
            return cls()
        main = list(plan.value).index(1)
        signs = plan.runs[main].reports(params).extra
        own = Noise(signs.variance[-1], signs.error[plan.steps[main]].max())
        least = Noise(plan.least.variance, np.max(plan.least.moments))
        factor = Noise(*(float(max(b / max(a, b / 100), 1)) if b else 1.0 for a, b in zip(own, least, strict=True)))
        most = Noise(GROWTH * signs.variance.max(), GROWTH**0.5 * own.moments).at_least(SOUND)
        return cls(factor, Noise(*map(float, most)))
