"""Most of the suite's time is compilation, so the tests compile with less effort, and each program only once."""

import atexit
import os
import shutil
import tempfile

import pytest

from zakai.numerics.xla_flags import compiler_flags

# Small matrices gain nothing from threads, and parallel test workers would fight over them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("XLA_FLAGS", f"--xla_backend_optimization_level=1 {compiler_flags(cores=1)}")

# Nor should a worker use the cores of the others.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {(cores := sorted(os.sched_getaffinity(0)))[int(worker[2:]) % len(cores)]})

# Workers and subprocesses inherit the folder.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="zakai-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


@pytest.fixture
def unoptimised():
    """For a test whose programs hardly run: they compile twice as fast, and run several times slower."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
