"""The whole law at one row of an ensemble filter, on the host."""

from dataclasses import dataclass

import numpy as np

from zakai.laws import Law, MultiNormal, Normal
from zakai.laws.on_grid.law import Atoms
from zakai.numerics.trees import Numbers


@dataclass(frozen=True, eq=False, repr=False)
class Members(Atoms):
    """Equally likely members. The density is the Gaussian of their mean and covariance, which the update assumes."""

    @classmethod
    def of(cls, X: np.ndarray) -> "Members":
        """From members (members, states)."""
        return cls(X[:, 0] if X.shape[1] == 1 else X, np.full(len(X), 1 / len(X)))

    @property
    def discrete(self) -> bool:
        return False

    @property
    def sd(self) -> Numbers:
        return self.nodes.std(0, ddof=1)

    def marginal(self, state: int) -> Law:
        return Members(self.nodes.reshape(len(self.nodes), -1)[:, state], self.weights)

    def logpdf(self, x: Numbers) -> Numbers:
        if self.size >= len(self.nodes):
            raise self._lacks("density unless it has more members than states")
        return (MultiNormal(self.mean, np.cov(self.nodes.T)) if self.shape else Normal(self.mean, self.sd)).logpdf(x)

    def pdf(self, x: Numbers) -> Numbers:
        return np.exp(self.logpdf(x))

    def quantile(self, q: Numbers) -> Numbers:
        """Of each state apart, along a new last axis if there are several."""
        return quantiles(self.nodes, q, 0)

    def __repr__(self) -> str:
        return f"<law of {len(self.nodes)} members: mean {self.mean}, sd {self.sd}>"


def quantiles(X: np.ndarray, levels: Numbers, axis: int) -> np.ndarray:
    """Along the members' axis, by the rule that is nearly unbiased for a small sample."""
    return np.quantile(X, levels, axis, method="median_unbiased")
