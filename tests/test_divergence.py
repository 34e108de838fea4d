"""Divergences against closed forms, and the theorems that they obey."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import zakai as zk
from zakai.laws import (
    Bernoulli,
    Beta,
    Cauchy,
    Censored,
    Custom,
    Exponential,
    Gamma,
    Laplace,
    LogNormal,
    Mixture,
    MultiNormal,
    MultiStudentT,
    NegativeBinomial,
    Normal,
    Point,
    Poisson,
    StudentT,
    Uniform,
    VonMises,
)
from zakai.laws.on_grid.law import Atoms, Joint
from zakai.laws.state_space import StateSpace
from zakai.solvers.enkf.law import Members

KINDS = ("tv", "hellinger", "kl", "chi2")
FUNCTIONS = {
    "tv": lambda r: abs(r - 1),
    "hellinger": lambda r: (np.sqrt(r) - 1) ** 2,
    "kl": lambda r: r * math.log(r),
    "chi2": lambda r: r**2 - 1,
}


def each(p, q, kinds=KINDS):
    return np.array([zk.divergence(p, q, kind) for kind in kinds])


def hidden(law):
    """The same law, in a form that has no closed divergence."""
    return Mixture(1, law)


def finite(masses):
    return Atoms(np.arange(len(masses), dtype=float), np.asarray(masses, float))


@pytest.mark.parametrize("family", [Normal, LogNormal])
@pytest.mark.parametrize("form", [lambda law: law, hidden])
def test_normal_laws_and_their_images(family, form):
    p, q = form(family(0, 1)), form(family(1, 2**0.5))

    assert_allclose(each(p, q), [0.691280170293, 0.213304028369**0.5, 0.346573590280, 0.611514418616], atol=1e-9)
    assert_allclose(zk.divergence(q, p, "kl"), 0.653426409720, atol=1e-9)
    assert zk.divergence(q, form(family(0, 0.99)), "chi2") == np.inf
    assert_allclose(zk.divergence(p, form(family(1, 1)), "tv"), 0.765849845096, atol=1e-9)


def test_the_border_of_an_infinite_chi2():
    assert zk.divergence(Normal(1, 2**0.5), Normal(0, 1), "chi2") == np.inf


def test_correlated_gaussians():
    p, q = MultiNormal([0, 0], [[1, 0.5], [0.5, 2]]), MultiNormal([1, -1], [[2, -0.3], [-0.3, 1]])
    x = np.stack(np.meshgrid(*[np.linspace(-11, 11, 1001)] * 2), -1)
    a, b = (stats.multivariate_normal(law.loc, law.cov).pdf(x) for law in (p, q))

    assert_allclose(each(p, q, ["kl", "hellinger"]), [1.059450533344, 0.488628409596**0.5], atol=1e-11)
    assert_allclose(zk.divergence(p, q, "tv"), abs(a - b).sum() * 0.022**2, atol=2e-6)
    assert_allclose(each(hidden(p), q, KINDS[:3]), each(p, q, KINDS[:3]), rtol=1e-4)


def test_total_variation_in_ten_dimensions():
    radius = 10 * np.log(4) / (1 - 1 / 4)
    truth = 2 * (stats.chi2.cdf(radius, 10) - stats.chi2.cdf(radius / 4, 10))

    assert_allclose(zk.divergence(Normal(np.zeros(10), 1), Normal(np.zeros(10), 2), "tv"), truth, atol=1e-8)
    assert_allclose(zk.divergence(Normal(np.zeros(10), 1), Normal(np.zeros(10), 2), FUNCTIONS["tv"]), truth, rtol=3e-3)


@pytest.mark.parametrize("form", [lambda law: law, hidden])
def test_near_and_far_laws_keep_their_digits(form):
    assert_allclose(each(form(Normal(0, 1)), Normal(1e-9, 1)), [1e-9 * (2 / np.pi) ** 0.5, 5e-10, 5e-19, 1e-18], 1e-5)
    assert_allclose(each(form(Normal(0, 1)), Normal(1e3, 1), KINDS[:3]), [2, 2**0.5, 5e5], 1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_a_convex_function_gives_the_named_divergence(kind):
    for p, q in [(Normal(0, 1), Normal(1, 2)), (Normal(0, 1), Normal(20, 1)), (Uniform(0, 2), Uniform(1, 4))]:
        named = zk.divergence(p, q, kind) ** (2 if kind == "hellinger" else 1)
        assert_allclose(zk.divergence(p, q, FUNCTIONS[kind]), named, 1e-8)


@pytest.mark.parametrize(
    ("p", "q"),
    [
        (Gamma(0.3, 2), Gamma(0.4, 1)),
        (Beta(2, 0.7), Beta(1.5, 0.9)),
        (Poisson(3), Poisson(0.5)),
        (Exponential(3), Gamma(1, 1)),
    ],
)
def test_quadrature_meets_the_closed_forms(p, q):
    assert_allclose(each(hidden(p), q, KINDS[1:]), each(p, q, KINDS[1:]), 2e-7)


def test_heavy_tails():
    assert_allclose(zk.divergence(Cauchy(0, 1), Cauchy(3, 2)), np.log(18 / 8), 1e-10)
    slow = stats.t(2.2)
    assert_allclose(
        zk.divergence(StudentT(2.2, 0, 1), Normal(0, 1)), (np.log(2 * np.pi) + 11) / 2 - slow.entropy(), 1e-8
    )
    for p in (Cauchy(0, 1), StudentT(2, 0, 1)):
        assert zk.divergence(p, Normal(0, 1)) == np.inf
    assert zk.divergence(Laplace(0, 1), Normal(0, 50), "chi2") == np.inf
    assert zk.divergence(NegativeBinomial(3, 50), Poisson(3), "chi2") == np.inf


def test_supports_that_differ():
    assert_allclose(each(Uniform(0, 1), Uniform(0, 2)), [1, (2 - 2**0.5) ** 0.5, np.log(2), 1], 1e-10)
    assert zk.divergence(Uniform(0, 2), Uniform(0, 1)) == np.inf
    assert zk.divergence(Normal(0, 1), Uniform(-100, 100)) == np.inf
    assert_allclose(each(Point(0), Normal(0, 1)), [2, 2**0.5, np.inf, np.inf])
    assert_allclose(each(Bernoulli(0.5), Poisson(1), ["tv", "kl"]), [2 - 4 / np.e, 1 - np.log(2)], 1e-12)
    assert_allclose(zk.divergence(Point(2), Poisson(1)), 1 + np.log(2), 1e-12)
    line = [[1, 2], [2, 4]]
    assert_allclose(zk.divergence(MultiNormal([0, 0], line), MultiNormal([1, 2], line)), 0.5)
    assert zk.divergence(MultiNormal([0, 0], line), MultiNormal([1, 1], line), "tv") == 2


def test_a_gaussian_of_no_spread_is_a_point():
    known = MultiNormal([0.1, 2.0], np.zeros((2, 2)))
    equal_members = Members.of(np.tile([0.1, 2.0], (3, 1)))  # their mean is not 0.1, by rounding
    for same in (Point([0.1, 2.0]), equal_members):
        assert zk.divergence(same, known) == zk.divergence(known, same) == 0
    for other in (Point([0.1, 2.5]), MultiNormal([0.1, 2.0], np.eye(2))):
        assert zk.divergence(known, other, "tv") == 2


def test_angles_censoring_and_any_density():
    from scipy.special import i0, i1

    assert_allclose(zk.divergence(VonMises(3, 2), VonMises(-3, 2)), 2 * i1(2) / i0(2) * (1 - np.cos(6)), 1e-10)
    inside = integrate.quad(lambda x: stats.norm.pdf(x) * (0.5 - x), 0, np.inf)[0]
    cut = [Censored(Normal(mean, 1), 0, np.inf) for mean in (0, 1)]
    assert_allclose(zk.divergence(*cut), inside + np.log(0.5 / stats.norm.cdf(-1)) / 2, 1e-9)
    gumbel = Custom(lambda x: -x - jnp.exp(-x))
    truth = (np.log(2 * np.pi) + np.pi**2 / 6 + np.euler_gamma**2) / 2 - 1 - np.euler_gamma
    assert_allclose(zk.divergence(gumbel, Normal(0, 1)), truth, 1e-9)


def test_student_in_the_plane():
    p, cov = MultiStudentT(5, [1, 0], [[2, 1], [1, 1]]), np.array([[2, 1], [1, 1]])
    truth = np.log(2 * np.pi) + 5 / 3 - stats.multivariate_t([1, 0], cov, 5).entropy()

    assert_allclose(zk.divergence(p, MultiNormal([1, 0], cov)), truth, 1e-4)


@pytest.mark.parametrize(
    ("p", "q", "kind", "words"),
    [
        (Normal(0, 1), Poisson(1), "kl", "discrete"),
        (Normal(0, 1), Normal([0, 0], 1), "kl", "one size"),
        (Normal(0, -1), Normal(0, 1), "kl", "not positive"),
        (Normal(0, 1), Normal(0, 2), "js", "choose from"),
        (Normal(0, 1), Normal(0, 2), np.log, "convex"),
        (Normal(0, 1), 3.0, "kl", "two laws"),
        (Normal(0, 1), VonMises(0, 1), "kl", "circle"),
        (Normal(0, 1), zk.laws.Stationary(), "kl", "has no"),
    ],
)
def test_refusals(p, q, kind, words):
    with pytest.raises(zk.InputError, match=words):
        zk.divergence(p, q, kind)


def test_a_density_that_is_not_normalised_is_refused():
    with pytest.raises(zk.AccuracyError, match="integrate to 1"):
        zk.divergence(Custom(lambda x: -(x**2)), Normal(0, 1))


WALK = zk.Model(
    ["x"],
    parameters={"m": 0.0, "sd": 1.0},
    drift=lambda x, t, p: -x,
    diffusion=1.0,
    prior=lambda x, t, p: Normal(p.m, p.sd),
    observations={"y": lambda x, t, p: Normal(x[0], 1.0)},
)
DATA = {"t": np.arange(8) / 4, "y": np.sin(np.arange(8))}


def test_rows_of_different_grids_agree_with_the_kalman_filter():
    models = WALK, WALK.with_parameters(m=1.0, sd=1.2)
    exact, grids = ([zk.filter(model, DATA, method=method) for model in models] for method in ("kalman", "grid"))

    for pair in (grids, [grids[0], exact[1]], [exact[0], grids[1]]):
        assert_allclose(each(*pair), each(*exact), 1e-4)
    assert zk.divergence(grids[0], exact[0], "hellinger").max() < 1e-5
    with pytest.raises(zk.AccuracyError, match="tails"):
        zk.divergence(Normal(30, 1), grids[0].law(0))
    assert_allclose(zk.divergence(Normal(30, 1), grids[0].law(0), "tv"), 2)
    with pytest.raises(zk.InputError, match="same times"):
        zk.divergence(exact[0], zk.filter(WALK, {"t": [0], "y": [0]}))


def banana(mean, sd, size, bend):
    """The law of (u, v + bend u²) for independent normal u and v, on a bent lattice."""
    z = np.stack(np.meshgrid(*[np.linspace(-7, 7, size)] * 2, indexing="ij"), -1).reshape(-1, 2)
    (u, v), weights = (mean + sd * (z @ [[0.8, 0.6], [-0.6, 0.8]])).T, np.exp(-(z**2).sum(1) / 2)
    space = StateSpace((-np.inf,) * 2, (np.inf,) * 2, (np.inf,) * 2)
    return Joint(np.stack([u, v + bend * u**2], 1), weights / weights.sum(), (size, size), space)


@pytest.mark.parametrize("bend", [0.0, 0.2])
def test_bending_two_lattices_alike_changes_nothing(bend):
    mean, sd = np.array([0.5, -0.3]), np.array([1.1, 1.2])

    found = each(banana(0, 1, 32, bend), banana(mean, sd, 40, bend))

    assert_allclose(found, each(Normal([0, 0], 1), Normal(mean, sd)), 3e-3)


@pytest.mark.parametrize("seed", range(5))
def test_a_change_of_variables_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    means, roots, (A, b) = (
        rng.normal(size=(2, 4)),
        np.eye(4) + rng.normal(size=(2, 4, 4)) / 9,
        np.split(rng.normal(size=(5, 4)), [4]),
    )
    A = A * 10.0 ** rng.integers(-6, 6, (4, 1))
    before = [MultiNormal(m, C @ C.T) for m, C in zip(means, roots, strict=True)]
    after = [MultiNormal(A @ (m + b[0]), A @ C @ C.T @ A.T) for m, C in zip(means, roots, strict=True)]
    assert_allclose(each(*after), each(*before), 1e-7)

    def mixtures(family):
        return [Mixture(1, family(m[0], 0.8), 2, family(m[1], sd)) for m, sd in zip(means, (0.5, 1), strict=True)]

    assert_allclose(each(*mixtures(LogNormal)), each(*mixtures(Normal)), 1e-8)


@pytest.mark.parametrize("seed", range(20))
def test_data_processing_and_the_inequalities_between_kinds(seed):
    rng = np.random.default_rng(seed)
    (p, q), kernel = rng.dirichlet(np.ones(6), 2), rng.dirichlet(np.full(4, 0.2), 6)
    kinds = [*KINDS, lambda r: np.maximum(r - 2, 0)]

    tv, h, kl, *_ = before = each(finite(p), finite(q), kinds)

    assert (each(finite(p @ kernel), finite(q @ kernel), kinds) <= before + 1e-12).all()
    assert h**2 <= tv <= min(h * np.sqrt(4 - h**2), np.sqrt(2 * kl), 2 * np.sqrt(-np.expm1(-kl)))
    assert h**2 <= -2 * np.expm1(-kl / 2)


def updated(law, likelihoods):
    """The chance of each observation, and the law after it."""
    evidence = likelihoods @ law
    return evidence, [finite(row) for row in likelihoods * law / evidence[:, None]]


@pytest.mark.parametrize("seed", range(20))
def test_the_bayes_step(seed):
    rng = np.random.default_rng(seed)
    (p, q), likelihoods = rng.dirichlet(np.ones(5), 2), rng.dirichlet(np.full(3, 0.5), 5).T
    (chance, ps), (forecast, qs) = updated(p, likelihoods), updated(q, likelihoods)
    tv, h, kl = each(finite(p), finite(q), KINDS[:3])

    tvs, hs, kls = np.array([each(*pair, KINDS[:3]) for pair in zip(ps, qs, strict=True)]).T

    factor = likelihoods.max(1) / np.maximum(chance, forecast)
    assert (tvs <= factor * tv).all()
    assert (np.sin(2 * np.arcsin(hs / 2)) <= np.sqrt(factor) * np.sin(2 * np.arcsin(h / 2))).all()
    assert_allclose(chance @ kls, kl - zk.divergence(finite(chance), finite(forecast)))
    assert chance @ tvs <= 2 * tv and chance @ hs**2 <= 2 * h**2


def test_only_kl_from_the_truth_must_fall_on_average():
    p, q, halves = np.array([0.2, 0.5, 0.01, 0.29]), np.array([0.4, 0.5, 0.09, 0.01]), np.eye(2).repeat(2, 1)
    (chance, ps), (forecast, qs) = updated(p, halves), updated(q, halves)

    def four(p, q):
        return [
            zk.divergence(p, q, "tv"),
            zk.divergence(p, q, "hellinger") ** 2,
            zk.divergence(q, p),
            zk.divergence(p, q),
        ]

    assert_allclose(four(finite(p), finite(q)), [0.56, 0.266611278908, 0.441336125884, 0.815914108811], atol=1e-11)
    after = chance @ np.array(list(map(four, ps, qs)))
    assert_allclose(after, [0.742222222222, 0.328724615226, 0.861541137293, 0.662250522007], atol=1e-11)
    assert_allclose(zk.divergence(finite(chance), finite(forecast)), 0.153663586804, atol=1e-11)


@pytest.mark.parametrize("y", [-3.0, 0.4])
def test_one_gaussian_reading_halves_kl(y):
    p, q = (zk.filter(WALK.with_parameters(m=m), {"t": [0], "y": [y]}) for m in (0, 1))

    assert_allclose(zk.divergence(p, q), [0.25])
    assert_allclose(zk.divergence(Normal(0, 2**0.5), Normal(1, 2**0.5)), 0.25)
