"""Each trick in `numerics.xla` leaves the result as it was, and still has its effect on the compiled program."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import zakai as zk
from zakai.core.scan import scan
from zakai.laws import Normal
from zakai.numerics import xla
from zakai.numerics.trees import take

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def program(f, *args):
    return jax.jit(f).lower(*args).compile().as_text()


@pytest.mark.parametrize("size", [3, xla.WRITTEN_OUT + 1])
def test_only_a_small_product_is_written_out(size):
    a, b = RNG.normal(size=(2, size, size))

    np.testing.assert_allclose(jax.jit(xla.small_matmul)(a, b), a @ b, atol=1e-14)
    assert ("dot_general" in str(jax.make_jaxpr(xla.small_matmul)(a, b))) == (size > xla.WRITTEN_OUT)


def test_a_kalman_filter_that_settles_is_one_kernel():
    model = zk.Model(
        ["x", "v"],
        drift=lambda x, t, p: [x[1], -x[0] - x[1]],
        diffusion=1.0,
        prior=Normal(0.0, 1.0),
        observations={"y": lambda x, t, p: Normal(x[0], 1.0)},
    )
    run, kernel, state = zk.filter(model, {"t": np.arange(1024.0), "y": np.zeros(1024)}).laws.run.begin({})

    text = program(lambda *args: scan(*args, False)[1], kernel, state, take(run.rows, slice(xla.UNSPLIT_STACK)))

    assert kernel.settles and " while(" in text and " while(" not in text[text.index("ENTRY") :]


def test_a_matrix_is_not_copied_out_of_its_table():
    row, table, index = RNG.normal(size=5), RNG.normal(size=(2, 3, 5, 5)), (np.int64(1), np.int64(2))

    np.testing.assert_allclose(jax.jit(xla.row_times_slice)(row, table, index), row @ table[1, 2], atol=1e-14)
    whole = r"f64\[(1,1,)?5,5\]"
    assert not re.search(whole, program(xla.row_times_slice, row, table, index))
    assert re.search(whole, program(lambda row, table, index: row @ table[index], row, table, index))


def copies(guard):
    """How many times the program computes an array that three of its loops read."""

    def readers(x):
        y = guard(lambda: x * x + 3 * x)
        return (2 * y).sum(0), (y + 1).max(1), 5 * y[::-1]

    x = RNG.normal(size=(40, 50))
    np.testing.assert_allclose(jax.jit(readers)(x)[2], 5 * (x * x + 3 * x)[::-1], atol=1e-13)
    return program(readers, x).count("constant(3)")


def test_an_array_is_computed_once_for_all_the_loops_that_read_it():
    assert copies(lambda compute: compute()) > 1
    assert copies(xla.computed_once) == 1


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="older releases of XLA fuse across a barrier")
def test_a_barrier_does_the_same_without_a_branch():
    assert copies(lambda compute: xla.barrier(compute())) == 1


def test_a_callback_that_is_never_reached_keeps_a_program_on_its_thread():
    x, gap = jnp.arange(3.0), jnp.ones(())

    np.testing.assert_array_equal(jax.jit(xla.on_calling_thread)(x, gap), x)
    assert "callback" in program(xla.on_calling_thread, x, gap)


SPLIT = """
import jax, numpy as np
jax.config.update("jax_enable_x64", True)
for steps in ({0}, 8 * {0}):
    text = jax.jit(lambda a: a[:, :, None] * a[:, None]).lower(np.ones((steps, 6))).compile().as_text()
    print("outer_dimension_partitions\\":[\\"" in text)
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or os.cpu_count() < 2, reason="it needs two cores")
def test_a_short_stack_of_matrices_is_written_by_one_core():
    found = subprocess.run(
        [
            sys.executable,
            "-c",
            f"import os; os.sched_setaffinity(0, range(os.cpu_count())){SPLIT.format(xla.UNSPLIT_STACK)}",
        ],
        env={key: value for key, value in os.environ.items() if not key.startswith(("JAX_", "XLA_", "OMP_"))},
        capture_output=True,
        text=True,
        check=True,
    )
    assert found.stdout.split() == ["False", "True"]
