"""A stream's state knows a Python model by what it computes."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import zakai as zk
from zakai.laws import Custom, Normal
from zakai.model.fingerprint import difference, identity

YEARS = np.arange(1990, 2040)


def model(level, law=Normal):
    return zk.Model(
        "x",
        parameters={"r": 0.5},
        drift=lambda x, t, p: level(t, x[0]) - x,
        diffusion=1.0,
        prior=Normal(0, 1),
        observations={"y": lambda x, t, p: law(x[0], p.r)},
    )


def differ(first, second):
    with jax.enable_x64(True):
        first, second = identity(first), identity(second)
    assert difference(first, second) == difference(second, first)
    return difference(first, second) is not None


@pytest.mark.parametrize(
    "level",
    [
        lambda t, x, year: jnp.where(t >= year, 3.0, 0.0),
        lambda t, x, year: jnp.exp(-((t / 365.25 + 1970 - year) ** 2) * 1e6),
        lambda t, x, year: lax.cond(x > year, lambda: 1.0, lambda: 0.0),
        lambda t, x, year: jnp.asarray(year <= YEARS)[(t - 1990).astype(int)],
        lambda t, x, year: jnp.interp(t, np.array([2005.0, year, 2020]), np.array([0.0, 2, 0])),
        lambda t, x, year: jnp.where(t == 2012, year / 1000, 0.0),
        lambda t, x, year: (t > 2010 if year == 2010 else t >= 2010) * 1.0,
        lambda t, x, year: 2.0 * (t > year) + 3.0 * (t > 4025 - year),
        lambda t, x, year: 0.0 if year == 2010 else 4.0 * (t - 2000 == 15),
    ],
)
def test_a_break_that_moves_makes_another_model(level):
    assert differ(*(model(lambda t, x, year=year: level(t, x, year)) for year in (2010, 2015)))


def test_so_does_a_constant_in_a_custom_law():
    def capped(top):
        return lambda x, sd: Custom(lambda y: jnp.where(y > top, -jnp.inf, -((y - x) ** 2) / sd))

    assert differ(model(lambda t, x: 0.0, capped(3000)), model(lambda t, x: 0.0, capped(4000)))


def test_the_same_model_may_be_written_another_way():
    first = model(lambda t, x: jnp.where(t >= 2010, 3.0, 0.0) - x**3 / 4)
    assert not differ(first, model(lambda t, x: jax.jit(lambda a: 3 * (a - 2010 >= 0))(t) - 0.25 * x * x * x))


def stored_model(year=2010):
    knots, heights = np.array([2000.0, year, 2030]), np.array([0.0, 2, 1])
    return model(lambda t, x: jnp.where(t >= year, 3.0, 0.0) + jnp.interp(t, knots, heights) + np.float32(0.1) * x)


@pytest.mark.parametrize("name", ["stream-python.state", "stream-python-constants.state"])
def test_a_stored_state_resumes(name, tmp_path):
    """The first has no constants. Both hold the years 2008 and 2009."""
    path = shutil.copy(Path(__file__).parent / "stored" / name, tmp_path)
    if "constants" in name:
        with pytest.raises(zk.InputError, match="other equations"):
            zk.Stream(stored_model(2015), path)
    stream = zk.Stream(stored_model(), path)
    stream.update(t=2011, y=3.0)
    truth = zk.filter(stored_model(), {"t": [2008, 2009, 2011], "y": [1.0, 2.0, 3.0]})
    assert stream.loglik == pytest.approx(truth.loglik, abs=1e-6)
