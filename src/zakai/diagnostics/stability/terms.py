"""The kinds of dynamics that the theorems cover."""

from zakai.model.feynman_kac import FeynmanKac
from zakai.model.terms import Diffusion, MarkovChain
from zakai.numerics.proofs.algebra import Unprovable


def require_covered(fk: FeynmanKac) -> None:
    """Raise `Unprovable` unless the dynamics are one diffusion or one Markov chain. Any other term would go unseen."""
    for term in fk.terms:
        if type(term) not in (Diffusion, MarkovChain):
            raise Unprovable(f"it has {term.title}")
    if len(fk.terms) != 1:
        raise Unprovable("its dynamics are not a single diffusion or Markov chain")
