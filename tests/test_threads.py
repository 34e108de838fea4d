"""Spare cores change the time that a call takes, and nothing else."""

from itertools import count
from threading import Barrier

import jax.numpy as jnp
import numpy as np
import pytest

import zakai as zk
from zakai.core import threads
from zakai.core.progress import progress
from zakai.laws import Normal
from zakai.solvers.grid.point_mass import runs


def pretend(monkeypatch, number):
    for module in (threads, runs):
        monkeypatch.setattr(module, "cores", lambda: number)


def test_jobs_run_at_once_in_float64_and_come_back_in_order(monkeypatch):
    pretend(monkeypatch, 2)
    meeting = Barrier(2, timeout=60)

    def job(k):
        meeting.wait()
        return float(jnp.asarray(k) + 1e-12)

    assert threads.thread_map(job, [1.0, 2.0]) == [1 + 1e-12, 2 + 1e-12]


def test_a_failure_stops_the_other_sweeps(monkeypatch):
    pretend(monkeypatch, 2)
    meeting, chunks = Barrier(2, timeout=60), count()

    def job(fails):
        meeting.wait()
        while not fails and next(chunks) < 10**8:
            progress.get()(0, 1)
        raise zk.ModelError("undefined")

    with pytest.raises(zk.ModelError):
        threads.thread_map(job, [True, False])
    assert next(chunks) < 10**8


@pytest.mark.usefixtures("unoptimised")
def test_a_lattice_gives_the_same_numbers_on_any_number_of_cores(monkeypatch):
    observations, found = {"y": lambda x, t, p: Normal(jnp.sin(x[0] + x[1]), 0.5)}, []
    model = zk.Model(2, diffusion=0.3, prior=Normal(np.zeros(2), 0.3), observations=observations)
    for number in (1, 2):
        pretend(monkeypatch, number)
        found.append(zk.filter(model, {"t": [0, 1, 2], "y": [0.2, 0.5, 0.1]}, tol=0.01))
    assert found[0].loglik == found[1].loglik and (found[0].mean == found[1].mean).all()
