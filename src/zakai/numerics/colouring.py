from jax import Array

from zakai.numerics.matrices import factorise, root


def colouring(cov: Array) -> Array:
    """A matrix that turns standard normal draws into ones of this covariance, which may be singular."""
    T, D, _ = factorise(cov)
    return T.T * root(D)
