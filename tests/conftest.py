import os

# Small matrices gain nothing from threads, and parallel test workers would fight over them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
