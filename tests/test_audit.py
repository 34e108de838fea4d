"""Problems that invite a confident wrong answer: narrow features, dropped modes, rare values and false verdicts."""

from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from adversarial import FAMILIES, bell, case, dense, errors, even, normal, summary
from closed_forms import assert_within, gauss_panels
from scipy import special, stats

import zakai as zk
from zakai.laws import Bernoulli, Binomial, Custom, Mixture, Normal, Poisson, Uniform

slow = pytest.mark.slow


def assert_honest(result, truth, slack=0.0):
    """The errors that it states hold: as bounds on a grid, and as standard errors with particles."""
    spread, (loglik, moments) = 4 if result.method == "particle" else 1, errors(result, truth)
    assert loglik <= spread * result.loglik_error + slack
    assert moments <= spread * max(result.moment_error, 1e-3) + slack


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        ("beam", 9),  # dark throughout, so the beam only makes a hole
        ("beam", 45),  # 90,000 times narrower than the prior
        ("trapdoor", 6),
        ("barrier", 7),
        ("square", 1),  # the other mode is there from the first row
        ("wells", 22),  # it is reached across a barrier, and ends with a share of 2e-6
        pytest.param("square", 127, marks=slow),  # it takes rows to form
        pytest.param("sharp", 3, marks=slow),
        pytest.param("leap", 8, marks=slow),
    ],
)
def test_one_state_meets_its_aim(name, seed):
    model, data, aim, truth = case(name, 1, seed)

    assert_within(zk.filter(model, data), truth, aim, FAMILIES[name].slack)


@pytest.mark.parametrize(
    ("name", "seed"), [("distance", 29), pytest.param("hunch", 5, marks=slow), pytest.param("sharp", 3, marks=slow)]
)
def test_two_states_meet_their_aim_on_a_lattice_for_each_mode(name, seed):
    model, data, aim, truth = case(name, 2, seed)

    result = zk.filter(model, data)

    assert_within(result, truth, aim, FAMILIES[name].slack)
    law = result.law(-1)
    np.testing.assert_allclose(law.mean, truth[1][-1], atol=aim * truth[2][-1].min())
    np.testing.assert_allclose(law.marginal(0).cdf(law.quantile(0.3)[0]), 0.3, atol=1e-6)


def mirror(dim=1, **parameters):
    """The prior has the wrong sign, and z tells so slowly. Any further states are idle."""
    return zk.Model(
        dim,
        parameters={"slope": 1.0} | parameters,
        diffusion=[0.03] + [0.5] * (dim - 1),
        prior=[Normal(1.5, 0.3)] + [Normal(0, 1)] * (dim - 1),
        observations={"y": lambda x, t, p: Normal(x[0] ** 2, 0.2), "z": lambda x, t, p: Normal(p.slope * x[0], 3)},
    )


def mirror_data(count, slope=1.0):
    rng = np.random.default_rng(1)
    y, z, nodes = 2.25 + 0.2 * rng.normal(size=count), -1.5 + 3 * rng.normal(size=count), even(-4, 4, 0.018)
    likelihoods = [
        lambda x, y=y, z=z: normal(y, x**2, 0.2) + normal(z, slope * x, 3) for y, z in zip(y, z, strict=True)
    ]
    rows = dense(lambda k: nodes, lambda x: normal(x, 1.5, 0.3), lambda a, b: normal(b, a, 0.03), likelihoods)
    return {"t": np.arange(count), "y": y, "z": z}, summary(rows)


@pytest.mark.slow
def test_both_modes_show_in_the_law_and_the_smoother_takes_the_winner():
    data, (loglik, mean, sd) = mirror_data(160)
    tie = int(np.argmax(sd))

    law, smoothed = zk.filter(mirror(), data).law(tie), zk.smooth(mirror(), data)

    below = law.cdf(0.0)
    assert 0.1 < below < 0.9
    assert mean[tie] == pytest.approx(
        below * law.quantile(below / 2) + (1 - below) * law.quantile((1 + below) / 2), abs=0.01
    )
    assert abs(smoothed.loglik - loglik) <= smoothed.loglik_error + 1e-8
    assert (smoothed.mean < -1).all()


@slow
def test_three_states_follow_a_mode_that_gains_slowly():
    data, (loglik, mean, _) = mirror_data(160)

    result = zk.filter(mirror(3), data)

    assert abs(result.loglik - loglik) <= result.loglik_error <= 0.15
    assert result.mean[-1, 0] == pytest.approx(mean[-1], abs=0.01)


def test_particles_refuse_a_mode_that_they_cannot_follow():
    with pytest.raises(zk.AccuracyError, match="far mode"):
        zk.filter(mirror(), mirror_data(160)[0], method="particle")


def test_particles_answer_beside_a_mode_that_gains_nothing():
    data, truth = mirror_data(160, slope=0.0)

    assert_honest(zk.filter(mirror(slope=0.0), data, method="particle"), truth)


@pytest.mark.slow
def test_a_likelihood_sees_a_mode_that_wins_only_at_other_values():
    data, (loglik, *_) = mirror_data(160)
    likelihood = zk.likelihood(mirror(slope=-1.0), data)

    assert likelihood({"slope": 1.0}) == pytest.approx(loglik, abs=1e-6)


@pytest.mark.parametrize("history", [1000, pytest.param(40, marks=slow)])
def test_a_stream_follows_a_mode_that_gains_slowly_or_refuses_once_it_is_beyond_its_history(history):
    data, (loglik, mean, sd) = mirror_data(160)
    stream, means = zk.Stream(mirror(), history=history), []

    with suppress(zk.AccuracyError):
        for row in zip(*data.values(), strict=True):
            means.append(stream.update(dict(zip(data, row, strict=True))).mean[0])

    assert len(means) == 160 or history < 160
    assert (abs(means - mean[: len(means)]) <= 1e-6 * sd[: len(means)]).all()


def shining(centre, width, prior=None):
    return zk.Model(
        1,
        parameters={"c": 13.0},
        diffusion=0.1,
        prior=prior or Normal(0, 50),
        observations={"y": lambda x, t, p: Poisson(1 + 20 * jnp.exp(-(((x[0] - centre(t, p)) / width) ** 2) / 2))},
    )


def shining_truth(centres, y, width=0.3):
    """The first row is so bright that all the mass is in the beam."""
    nodes = even(centres.min() - 4, centres.max() + 4, 0.02)
    likelihoods = [
        lambda x, c=c, y=y: stats.poisson.logpmf(y, 1 + 20 * bell(x, c, width)) for c, y in zip(centres, y, strict=True)
    ]
    return summary(dense(lambda k: nodes, lambda x: normal(x, 0, 50), lambda a, b: normal(b, a, 0.1), likelihoods))


BRIGHT = {"t": np.arange(6), "y": np.array([24, 19, 22, 15, 18, 21])}


def test_a_beam_that_moves_is_followed():
    result = zk.filter(shining(lambda t, p: p.c + 0.05 * t, 0.3), BRIGHT)

    assert_within(result, shining_truth(13 + 0.05 * BRIGHT["t"], BRIGHT["y"]), 1e-6, 1e-9)


@pytest.mark.slow
def test_a_likelihood_finds_a_beam_that_a_parameter_has_moved():
    likelihood = zk.likelihood(shining(lambda t, p: p.c, 0.3), BRIGHT)

    assert likelihood({"c": -41.0}) == pytest.approx(shining_truth(np.full(6, -41.0), BRIGHT["y"])[0], abs=1e-6)


@pytest.mark.slow
def test_a_stream_finds_a_beam_that_comes_to_the_law():
    y, stream = np.array([1, 0, 2, 24]), zk.Stream(shining(lambda t, p: jnp.where(t < 3, 1e4, p.c), 0.3))

    last = [stream.update(t=t, y=count) for t, count in enumerate(y)][-1]

    x, dx = gauss_panels(np.array([-900, -300, 0, 10, 12, 14, 16, 300, 900]))
    masses = np.exp(normal(x, 0, np.sqrt(2500.03)) + stats.poisson.logpmf(24, 1 + 20 * bell(x, 13, 0.3))) * dx
    assert stream.loglik == pytest.approx(stats.poisson.logpmf(y[:3], 1).sum() + np.log(masses.sum()), abs=1e-6)
    assert last.mean[0] == pytest.approx(masses @ x / masses.sum(), abs=1e-6)


def test_particles_find_a_beam_or_refuse():
    truth = shining_truth(np.full(6, 13.0), BRIGHT["y"])

    assert_honest(zk.filter(shining(lambda t, p: p.c, 0.3), BRIGHT, method="particle"), truth)
    with pytest.raises(zk.AccuracyError, match="feature about .* wide in the model's observations, near x0 = 13"):
        zk.filter(shining(lambda t, p: p.c, 5e-5), BRIGHT, method="particle")


def test_a_narrow_part_of_a_custom_prior_keeps_its_mass():
    def logpdf(x):
        parts = jnp.stack([jax.scipy.stats.norm.logpdf(x, 0, 50), jax.scipy.stats.norm.logpdf(x, 13, 1e-4)])
        return jax.nn.logsumexp(parts) - np.log(2)

    model = zk.Model(
        1, diffusion=1, prior=Custom(logpdf, scale=50), observations={"y": lambda x, t, p: Normal(x[0], 30)}
    )

    result = zk.filter(model, {"t": [0], "y": [10.0]})

    exact = np.logaddexp(normal(10, 0, np.hypot(50, 30)), normal(10, 13, np.hypot(1e-4, 30))) - np.log(2)
    assert result.loglik == pytest.approx(exact, abs=1e-6)


@slow
def test_a_lattice_keeps_the_narrow_part_of_a_step():
    sticky = zk.Model(
        2,
        prior=Normal(np.zeros(2), 1),
        next=[lambda x, t, p: Mixture(4, Normal(x[0], 1e-4), 1, Normal(x[0], 1)), Normal(0, 1)],
        observations={"y": lambda x, t, p: Normal(x[0], 1)},
    )

    result = zk.filter(sticky, {"t": [0, 1], "y": [1.0, 0.0]})

    second = np.logaddexp(np.log(0.8) + normal(0, 0.5, 1.5**0.5), np.log(0.2) + normal(0, 0.5, 2.5**0.5))
    assert abs(result.loglik - normal(1, 0, 2**0.5) - second) <= result.loglik_error + 1e-8 <= 1e-3


def test_a_chain_of_counts_keeps_a_far_mode():
    model = zk.Model(
        1,
        prior=Poisson(10),
        next=lambda x, t, p: x[0],
        observations={"y": lambda x, t, p: Normal(abs(x[0] - 30), 1), "z": lambda x, t, p: Normal(x[0], 40)},
    )
    rng, n = np.random.default_rng(0), np.arange(200)
    y, z = 20 + rng.normal(size=150), 50 + 40 * rng.normal(size=150)

    result = zk.filter(model, {"t": np.arange(150), "y": y, "z": z})

    logs = stats.poisson.logpmf(n, 10) + (normal(y[:, None], abs(n - 30), 1) + normal(z[:, None], n, 40)).sum(0)
    assert result.loglik == pytest.approx(special.logsumexp(logs), abs=1e-6)
    assert result.mean[-1, 0] == pytest.approx(50, abs=0.01)


@pytest.mark.parametrize(
    "step",
    [
        lambda broken: Bernoulli(broken + (1 - broken) * 1e-7),
        pytest.param(lambda broken: Binomial(1, broken + (1 - broken) * 1e-7), marks=slow),
    ],
)
def test_particles_keep_a_rare_switch_alive(step):
    model = zk.Model(
        ["broken", "x"],
        prior=[Bernoulli(0), Normal(0, 0.5)],
        next=[lambda x, t, p: step(x[0]), Normal(0, 0.5)],
        observations={"y": lambda x, t, p: Normal(x[0] + x[1], 1)},
    )
    y = np.random.default_rng(0).normal(0, 1.25**0.5, 100) + (np.arange(100) >= 40)

    result = zk.filter(model, {"t": np.arange(100), "y": y})

    # One term for each row at which it may have broken, and one for never.
    whole, broken = (np.append(0, normal(y, level, 1.25**0.5).cumsum()) for level in (0, 1))
    terms = np.append(np.log(1e-7) + whole[1:-1] + broken[-1] - broken[1:-1], whole[-1])
    assert abs(result.loglik - special.logsumexp(terms)) <= 4 * result.loglik_error <= 0.2
    assert result.mean[-1, 0] == pytest.approx(1 - special.softmax(terms)[-1], abs=0.01)


@pytest.mark.slow
def test_particles_keep_a_rare_jump_that_the_next_row_shows():
    jumpy = zk.Model(
        1,
        prior=0.0,
        next=lambda x, t, p: Mixture(1, Normal(x[0], 0.1), 1e-9, Normal(x[0] + 5, 0.1)),
        observations={"y": lambda x, t, p: Normal(x[0], 0.5)},
    )

    result = zk.filter(jumpy, {"t": [0, 1], "y": [0.0, 5.0]}, method="particle")

    second = np.logaddexp(normal(5, 0, 0.26**0.5), np.log(1e-9) + normal(5, 5, 0.26**0.5))
    assert abs(result.loglik - normal(0, 0, 0.5) - second) <= 4 * result.loglik_error <= 0.2


def test_a_row_that_a_method_cannot_reach_is_not_called_impossible():
    model = zk.Model(
        1, diffusion=1, prior=Normal(0, 1), observations={"y": lambda x, t, p: Uniform(x[0] - 1, x[0] + 1)}
    )

    with pytest.raises(zk.AccuracyError) as refusal:
        zk.filter(model, {"t": [0, 1], "y": [0, 40.0]}, method="particle", proposal="bootstrap", particles=1000)

    assert "impossible" not in str(refusal.value)


def test_a_proof_of_an_impossible_row_serves_particles_too():
    model = zk.Model(1, prior=Normal(0, 1), observations={"y": lambda x, t, p: Uniform(x[0] - 1, x[0] + 1)})

    with pytest.raises(zk.AccuracyError, match="row 2: this row is impossible"):
        zk.filter(model, {"t": [0, 1], "y": [0, 2.1]}, method="particle", particles=1000)
