"""Most of the suite's time is compilation, so the tests compile with less effort, and each program only once."""

import atexit
import os
import shutil
import tempfile
from importlib.metadata import version

# Small matrices gain nothing from threads, and parallel test workers would fight over them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

FLAGS = "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
if version("jaxlib").startswith("0.10."):  # later versions have dropped this flag, and stop at one that is unknown
    FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", FLAGS)

# Workers and subprocesses inherit the folder.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    os.environ["JAX_COMPILATION_CACHE_DIR"] = tempfile.mkdtemp(prefix="zakai-tests-")
    atexit.register(shutil.rmtree, os.environ["JAX_COMPILATION_CACHE_DIR"], ignore_errors=True)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
