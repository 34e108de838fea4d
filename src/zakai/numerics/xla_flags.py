"""XLA's flags, by its release. It reads them once in a process, and stops at any that it does not know."""

from jaxlib import __version__

RELEASE = ".".join(__version__.split(".")[:2])

WHOLE_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=65536" * (RELEASE == "0.10")
"""Later releases make one kernel of a small filter's loop by themselves, which runs 4 to 20 times faster."""


def compiler_flags(cores: int) -> str:
    """For a process that spends most of its time compiling."""
    flags = [WHOLE_LOOPS]
    if RELEASE in ("0.10", "0.11", "0.12"):
        flags.append(f"--xla_cpu_parallel_codegen_split_count={min(cores, 32)}")  # each part has its overhead
    if RELEASE == "0.10":
        flags.append("--xla_cpu_use_fusion_emitters=false")  # a third less time to compile, and a tenth more to run
    return " ".join(flags).strip()
