"""What a user can choose of the particle filter."""

from dataclasses import dataclass

from zakai.core.solver import Solver


@dataclass(frozen=True, kw_only=True)
class ParticleOptions(Solver):
    """The fields of `Particle`, for the code that it calls."""

    particles: int | None = None  # if not given, as many as the tolerance needs
    proposal: str = "auto"  # or "twisted", "guided" or "bootstrap"
    scheme: str = "weak2"  # or "euler"
    resample: float = 0.5  # when the effective sample size falls below this share of the particles

    @property
    def bootstrap(self) -> bool:
        """Whether particles may only ever move by the model's own law."""
        return self.proposal == "bootstrap"
