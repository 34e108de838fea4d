"""zk.likelihood inside a NumPyro model: each subject's level reverts to a mean of its own, drawn from a population.

python examples/random_effects.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import zakai as zk

SUBJECTS, VISITS = 8, 25
MEANS = [f"mean{i}" for i in range(SUBJECTS)]

# An input picks the subject's own parameter, so that all the subjects share one likelihood and one compilation.
model = zk.Model(
    "level",
    parameters={"volatility": zk.Parameter(0.5, min=0), **dict.fromkeys(MEANS, 0.0)},
    drift=lambda x, t, p: jnp.stack([p[name] for name in MEANS])[p.subject.astype(int)] - x,
    diffusion=lambda x, t, p: p.volatility,
    prior="stationary",
    observations={"reading": lambda x, t, p: zk.laws.Normal(x[0], 0.2)},
    data=zk.Layout(time="week", series="subject", inputs=["subject"]),
)


def study(means):
    visits = {"week": np.tile(np.arange(VISITS), SUBJECTS), "subject": np.repeat(np.arange(SUBJECTS), VISITS)}
    return zk.simulate(model.with_parameters(**dict(zip(MEANS, means, strict=True))), visits).to_frame()


def population(loglik):
    centre = numpyro.sample("centre", dist.Normal(0, 10))
    spread = numpyro.sample("spread", dist.HalfNormal(2))
    volatility = numpyro.sample("volatility", dist.LogNormal(0, 1))
    with numpyro.plate("subjects", SUBJECTS):
        means = numpyro.sample("means", dist.Normal(centre, spread))
    numpyro.factor("data", loglik({"volatility": volatility, **dict(zip(MEANS, means, strict=True))}))


def sample(data):
    loglik = zk.likelihood(model, data)
    mcmc = MCMC(NUTS(lambda: population(loglik)), num_warmup=300, num_samples=500, progress_bar=False)
    mcmc.run(jax.random.key(0))
    return mcmc


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    sample(study(np.random.default_rng(0).normal(3, 1, SUBJECTS))).print_summary()
