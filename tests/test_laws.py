"""The laws against scipy.stats, and against mpmath where SciPy loses digits."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import zakai as zk
from zakai import laws as L
from zakai.numerics.special import beta_tails, gamma_tails

PAIRS = [
    (L.Normal(1, 2), stats.norm(1, 2)),
    (L.LogNormal(0.3, 0.7), stats.lognorm(0.7, scale=np.exp(0.3))),
    (L.StudentT(3.5, 1, 2), stats.t(3.5, 1, 2)),
    (L.Cauchy(1, 2), stats.cauchy(1, 2)),
    (L.Laplace(1, 2), stats.laplace(1, 2)),
    (L.Uniform(-1, 3), stats.uniform(-1, 4)),
    (L.Gamma(2.5, 3), stats.gamma(2.5, scale=1 / 3)),
    (L.Exponential(3), stats.expon(scale=1 / 3)),
    (L.Beta(0.7, 2.5), stats.beta(0.7, 2.5)),
    (L.Poisson(14.2), stats.poisson(14.2)),
    (L.Bernoulli(0.3), stats.bernoulli(0.3)),
    (L.Binomial(12, 0.3), stats.binom(12, 0.3)),
    (L.NegativeBinomial(4, 2.5), stats.nbinom(2.5, 2.5 / 6.5)),
]
LEVELS = np.array([1e-6, 0.05, 0.5, 0.9, 1 - 1e-6])
COV = np.array([[2.0, 0.6, -0.3], [0.6, 1.0, 0.2], [-0.3, 0.2, 0.5]])


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    """These tests compile many programs, and run each once."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
    jax.clear_caches()


def name(value):
    return type(value).__name__ if isinstance(value, L.Law) else ""


def assert_sample_follows(draws, cdf, points):
    """The empirical distribution function is within five standard errors."""
    expected = cdf(points)
    error = (draws[:, None] <= points).mean(0) - expected
    assert (abs(error) <= 5 * np.sqrt(expected * (1 - expected) / len(draws)) + 1e-12).all()


@pytest.mark.parametrize(("law", "truth"), PAIRS, ids=name)
def test_agrees_with_scipy(law, truth):
    x = np.array([*truth.ppf(LEVELS), -3.0, 0.25, 40.0])
    density = law.logpdf(x)

    assert isinstance(density, np.ndarray) and density.dtype == np.float64
    assert_allclose(density, truth.logpmf(x) if law.discrete else truth.logpdf(x), rtol=1e-12)
    assert_allclose([law.logcdf(x), law.logsf(x)], [truth.logcdf(x), truth.logsf(x)], rtol=1e-9, atol=1e-15)
    assert_allclose(law.quantile(LEVELS), truth.ppf(LEVELS), rtol=1e-9)
    assert_allclose([law.mean, law.sd, *law.support], [truth.mean(), truth.std(), *truth.support()], rtol=1e-13)
    assert np.isfinite(law.landmarks()).all()
    assert_sample_follows(law.sample(20_000, seed=1), truth.cdf, truth.ppf([0.05, 0.3, 0.5, 0.8, 0.95]))


@pytest.mark.parametrize("kappa", [0.0, 0.3, 4.0, 900.0])
def test_von_mises_agrees_with_quadrature(kappa):
    law = L.VonMises(1, kappa)
    x = 1 + np.array([-3, -0.5, 0.2, 2]) / np.sqrt(1 + kappa)
    norm = 2 * mp.pi * mp.besseli(0, kappa)
    cdf = [float(mp.quad(lambda u: mp.exp(kappa * mp.cos(u)) / norm, [-mp.pi, d - 0.1, d])) for d in x - 1]

    assert_allclose(law.logpdf(x + 6 * np.pi), kappa * np.cos(x - 1) - float(mp.log(norm)), rtol=1e-11)
    assert_allclose(law.cdf(x), cdf, rtol=1e-11)
    assert_allclose(law.quantile(cdf), x, rtol=1e-10)
    assert_sample_follows(law.sample(20_000), law.cdf, x)


def test_huge_counts_lose_no_digits():
    rng = np.random.default_rng(0)
    mean = 10 ** rng.uniform(0, 12, 60)
    k = np.round(abs(mean + np.sqrt(mean) * rng.normal(size=60) * 10 ** rng.uniform(0, 2, 60)))
    size, n = 10 ** rng.uniform(-1, 14, 60), np.round(k + 2 * mean)

    def exact(formula, *columns):
        with mp.workdps(50):
            return [float(formula(*map(mp.mpf, row))) for row in zip(*columns, strict=True)]

    def choose(a, b):
        return mp.loggamma(a + b + 1) - mp.loggamma(a + 1) - mp.loggamma(b + 1)

    poisson = exact(lambda k, m: k * mp.log(m) - m - mp.loggamma(k + 1), k, mean)
    binomial = exact(lambda k, n, p: choose(k, n - k) + k * mp.log(p) + (n - k) * mp.log(1 - p), k, n, mean / n)
    negative = exact(lambda k, m, r: choose(k, r - 1) - r * mp.log(1 + m / r) - k * mp.log(1 + r / m), k, mean, size)

    assert_allclose(L.Poisson(mean).logpdf(k), poisson, rtol=1e-10)
    assert_allclose(L.Binomial(n, mean / n).logpdf(k), binomial, rtol=1e-10)
    assert_allclose(L.NegativeBinomial(mean, size).logpdf(k), negative, rtol=1e-10)


def test_student_tends_to_normal():
    assert_allclose(L.StudentT(1e15, 0, 1).logpdf(1.5), stats.norm.logpdf(1.5), rtol=1e-13)


@pytest.mark.parametrize("mean", [0.5, 9.0, 1e8])
def test_poisson_draws_have_the_right_spread(mean):
    points = np.floor(mean + np.sqrt(mean) * np.array([-0.5, 0, 1, 2]))
    assert_sample_follows(L.Poisson(mean).sample(20_000), stats.poisson(mean).cdf, points)


def test_incomplete_gamma_and_beta_over_many_scales():
    rng = np.random.default_rng(1)
    a, b = 10 ** rng.uniform(-3, 4, (2, 400))
    q = np.where(rng.random(400) < 0.5, rng.random(400), 10 ** rng.uniform(-100, 0, 400))
    x = np.maximum(np.where(rng.random(400) < 0.5, stats.gamma.ppf(q, a), stats.gamma.isf(q, a)), 1e-200)
    p = special.expit(np.clip(np.log(a / b) + 5 * rng.normal(size=400) * np.sqrt(1 / a + 1 / b), -400, 27))

    with jax.enable_x64(True):
        gamma, beta = np.exp(jax.jit(gamma_tails)(a, x)), np.exp(jax.jit(beta_tails)(a, b, p, 1 - p))

    assert_allclose(gamma, [stats.gamma.cdf(x, a), stats.gamma.sf(x, a)], rtol=1e-9, atol=1e-280)
    assert_allclose(beta, [stats.beta.cdf(p, a, b), stats.beta.sf(p, a, b)], rtol=1e-9, atol=1e-280)


def test_tails_beyond_underflow():
    z = np.array([10, 29.9, 30.1, 1000])
    assert_allclose(L.Normal(0, 1).logsf(z), stats.norm.logsf(z), rtol=1e-14)
    assert_allclose(L.Gamma(3, 1).logsf(2000), float(mp.log(mp.gammainc(3, 2000, regularized=True))), rtol=1e-13)
    assert_allclose(L.Poisson(5000).logcdf(1), np.log(5001) - 5000, rtol=1e-13)
    assert_allclose(L.Binomial(5000, 0.1).logsf(4999), 5000 * np.log(0.1), rtol=1e-13)


@pytest.mark.parametrize(
    ("law", "x", "expected"),
    [
        (L.Normal(0, [0, -1, np.nan]), 1, [np.nan] * 3),
        (L.Uniform([2, np.nan, 0], 1), [5, 5, 1], [np.nan, np.nan, 0]),
        (L.Poisson([0, 0, -1, -1, 2]), [0, 1, 0, -1, 2.5], [0, -np.inf, np.nan, np.nan, -np.inf]),
        (L.Binomial([3, 3, 3, 0, 2.5], [0, 1, 1, 0.5, 0.5]), [0, 3, 2, 0, 1], [0, 0, -np.inf, 0, np.nan]),
        (L.NegativeBinomial(0, 2), [0, 1], [0, -np.inf]),
        (L.Gamma([0.5, 1, 2], np.e), 0, [np.inf, 1, -np.inf]),
        (L.Beta(1, [1, 2]), 1, [0, -np.inf]),
        (L.Mixture(-1, L.Normal(0, 1), 2, L.Normal(0, 1)), 0, np.nan),
        (L.Censored(L.Normal(0, 1), 2, 1), 0, np.nan),
        (L.MultiNormal([0, 0], [[1, 2], [2, 1]]), [0, 0], np.nan),
        (L.MultiNormal([0, 0], [[1, 0.5], [0, 1]]), [0, 0], np.nan),
    ],
    ids=name,
)
def test_edges_and_invalid_arguments(law, x, expected):
    assert_allclose(law.logpdf(x), expected, atol=1e-14)


@pytest.mark.parametrize(
    ("build", "y"),
    [
        (lambda a: L.Normal(0, a), 1.0),
        (lambda a: L.Poisson(a), 0.0),
        (lambda a: L.Binomial(4, a), 4.0),
        (lambda a: L.Gamma(a, a), 2.0),
        (lambda a: L.Mixture(a, L.Uniform(-1, a), 1, L.Normal(0, a)), 2.0),
        (lambda a: L.Censored(L.Normal(a, a), -20, jnp.inf * jnp.ones(())), -30.0),
        (lambda a: L.Censored(L.StudentT(4 * a, a, 1), 0.5, np.inf), 0.0),
        (lambda a: L.Censored(L.Poisson(a), -np.inf, 3), 3.0),
    ],
)
def test_gradients_are_right_and_never_nan(build, y):
    """At a = 0.5, against a central difference; then at edges, at invalid arguments, and with the cell missing."""

    def masked(a, y):
        value = build(a).log_likelihood(y[None])
        return jnp.where(jnp.isfinite(value), value, 0.0)

    a = np.array([0.5, 0.5 + 1e-6, 0.5 - 1e-6, 0.0, 1.0, -1.0, 0.5])
    with jax.enable_x64(True):
        value, slope = jax.device_get(jax.jit(jax.vmap(jax.value_and_grad(masked)))(a, np.array([y] * 6 + [np.nan])))

    assert_allclose(slope[0], (value[1] - value[2]) / 2e-6, rtol=1e-6)
    assert np.isfinite(slope).all()
    assert value[-1] == slope[-1] == 0


@pytest.mark.parametrize(
    ("law", "truth"),
    [
        (L.MultiNormal([1, 2, 3], COV), stats.multivariate_normal),
        (L.MultiStudentT(9, [1, 2, 3], COV), lambda loc, cov: stats.multivariate_t(loc, cov, df=9)),
    ],
    ids=name,
)
def test_missing_cells_of_a_joint_law_are_marginalised(law, truth):
    y, kept = np.array([0.3, 2.5, 1.0]), [0, 2]
    cov = COV * (9 / 7 if law.heavy else 1)

    assert_allclose(law.logpdf([y, -y]), truth(law.loc, COV).logpdf([y, -y]), rtol=1e-13)
    assert_allclose(law.log_likelihood([0.3, np.nan, 1]), truth(law.loc[kept], COV[kept][:, kept]).logpdf(y[kept]))
    assert_allclose(law.log_likelihood([np.nan, 2.5, np.nan]), law.marginal(1).logpdf(2.5))
    assert law.log_likelihood([np.nan] * 3) == 0
    assert_allclose(law.sd, np.sqrt(np.diag(cov)))
    assert_allclose(np.cov(law.sample(50_000).T), cov, atol=0.1)
    assert_allclose(law.expect(lambda x: x[0] * x[1]), 2 + cov[0, 1], rtol=1e-6)


def test_a_singular_normal_keeps_its_moments_and_draws():
    law = L.MultiNormal([1, 2], [[0, 0], [0, 4]])
    assert_allclose(law.quantile(0.5), [1, 2])
    assert (law.sample(5)[:, 0] == 1).all()


def test_vector_arguments_give_independent_components():
    law = L.Normal([0, 1, 2], 2)
    assert law.size == 3 and law.sample((4, 5)).shape == (4, 5, 3) and law.marginal(-1).mean == 2
    assert_allclose(law.log_likelihood([1, np.nan, 0]), stats.norm.logpdf([1, 0], [0, 2], 2).sum())
    assert_allclose(law.expect(lambda x: x @ x), 17)


def test_mixture():
    law = L.Mixture(1, L.Normal(-2, 0.5), 3, L.Laplace(3, 1))
    parts, x = (stats.norm(-2, 0.5), stats.laplace(3, 1)), np.array([-2.0, 0.0, 2.0, 4.0])

    assert_allclose(law.pdf(x), (parts[0].pdf(x) + 3 * parts[1].pdf(x)) / 4)
    assert_allclose(law.quantile((parts[0].cdf(x) + 3 * parts[1].cdf(x)) / 4), x, atol=1e-10)
    assert_allclose(law.logpdf(2000), np.log(0.75 / 2) - 1997)
    assert_allclose([law.mean, law.sd**2 + law.mean**2], [1.75, (4.25 + 3 * 11) / 4])
    assert_allclose(law.landmarks(), [[-2, 3], [0.5, 1]])
    assert_allclose(law.corners([1.0]), [-2])
    assert_sample_follows(law.sample(20_000), law.cdf, x)
    with pytest.raises(zk.ModelError, match="all discrete or all continuous"):
        L.Mixture(1, L.Normal(0, 1), 1, L.Poisson(1))


def test_censored():
    law, z = L.Censored(L.Normal(0, 1), -10, 1), stats.norm
    counts = L.Censored(L.Poisson(2), 1, 4)
    mean = z.sf(1) - z.pdf(1)

    assert_allclose(law.logpdf([-11, -10, 0, 1, 5]), [z.logcdf(-10)] * 2 + [z.logpdf(0)] + [z.logsf(1)] * 2)
    assert_allclose(law.quantile([0.5, 0.9]), [0, 1])
    assert_allclose([law.mean, law.sd**2], [mean, 1 - z.pdf(1) - mean**2])
    assert law.sample(100).max() == 1
    assert_allclose(counts.pdf([1, 2, 3, 4]).sum(), 1)
    assert_allclose(counts.mean, counts.pdf([1, 2, 3, 4]) @ [1, 2, 3, 4])


def test_expectations():
    assert_allclose(L.Normal(1e6, 1e-2).expect(lambda x: x > 1e6 + 1e-2), stats.norm.sf(1), rtol=1e-6)
    assert_allclose(L.Gamma(0.5, 2).expect(lambda x: np.array([1, x])), [1, 0.25], rtol=1e-9)
    assert_allclose(L.StudentT(3, 0, 1).expect(np.square), 3, rtol=1e-8)
    assert_allclose(L.Poisson(3).expect(np.square), 12, rtol=1e-12)


def test_corners_are_where_the_likelihood_breaks():
    assert_allclose(L.Uniform(0, 3).corners([1.0]), [1, 2])
    assert_allclose(L.Censored(L.Laplace(0.5, 1), 2, np.inf).corners([0.0]), [1.5])
    assert L.Normal(0, 1).corners([1.0]).shape == (0,)


def test_a_point():
    law = L.Point([1, 2])
    assert_allclose(
        [law.mean, law.sd, law.quantile(0.3), law.sample(), law.cdf(1)], [[1, 2], [0, 0], [1, 2], [1, 2], [1, 0]]
    )


def test_a_custom_law():
    law = L.Custom(lambda x: jnp.log(2 * x), support=(0, 1), sample=lambda key: jnp.sqrt(jax.random.uniform(key)))

    assert_allclose(law.logpdf([-1, 0.1]), [-np.inf, np.log(0.2)], rtol=1e-15)
    assert law.log_likelihood([np.nan]) == 0
    assert_sample_follows(law.sample(20_000), np.square, np.array([0.2, 0.5, 0.9]))
    with pytest.raises(zk.ModelError, match="no distribution function"):
        law.quantile(0.5)


def test_laws_work_inside_a_users_float32_trace():
    value = jax.jit(lambda x: L.Normal(x, 2).logpdf(1) + L.Normal(0, 1).logpdf(0))(0.5)
    assert value.dtype == jnp.float32
    assert_allclose(value, stats.norm.logpdf(1, 0.5, 2) + stats.norm.logpdf(0), rtol=1e-6)
