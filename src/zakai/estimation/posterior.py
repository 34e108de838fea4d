"""What a Bayesian fit found."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import arviz
import numpy as np
import xarray as xr

from zakai.estimation.objective import LogLikelihood
from zakai.estimation.result import Estimates, held
from zakai.io.export import FORMAT_VERSION
from zakai.io.outputs import save_netcdf
from zakai.model.model import Model
from zakai.numerics.trust_region import Evaluation
from zakai.results.estimates import Estimate

MAX_R_HAT, MIN_ESS = 1.01, 400
"""What Vehtari et al. (2021) ask of chains: the greatest R-hat, and the least effective sample size."""


@dataclass(frozen=True)
class Marginal(Estimate):
    """`value` and `se` are the posterior mean and sd, and `interval` has equal tails."""

    r_hat: float | None = None
    ess: float | None = None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Posterior(Estimates):
    """Draws from the posterior. `model` and `loglik` are at its mean."""

    headings = "mean", "sd"

    draws: Mapping[str, np.ndarray]  # each chains × draws
    stats: Mapping[str, np.ndarray]  # the sampler's, by ArviZ's names
    plans: int  # how many it took to serve the posterior
    recheck: float  # the largest error found by planning afresh at the furthest draws

    @classmethod
    def of(
        cls,
        model: Model,
        likelihood: LogLikelihood,
        loglik: Evaluation,
        x: np.ndarray,
        stats: Mapping[str, np.ndarray],
        level: float,
        notes: list[str],
        plans: int,
        recheck: float,
    ) -> "Posterior":
        """From the draws x (chains, draws, parameters), and the model and its log-likelihood at their mean."""
        draws = {name: x[..., i] for i, name in enumerate(likelihood.names)}
        marginals = {name: _marginal(values, level) for name, values in draws.items()}
        fixed, remarks = held(model)
        if unmixed := [name for name, found in marginals.items() if not (found.r_hat or np.inf) <= MAX_R_HAT]:
            remarks.append(f"R-hat is over {MAX_R_HAT} for {', '.join(unmixed)}: the chains disagree. Draw more.")
        elif few := [name for name, found in marginals.items() if not (found.ess or 0) >= MIN_ESS]:
            remarks.append(f"There are fewer than {MIN_ESS} effective draws of {', '.join(few)}. Draw more.")
        if count := stats["diverging"].sum():
            remarks.append(
                f"{count} draws diverged, so part of the posterior may have been missed. Give a min or max where the "
                "model is undefined, or try tighter priors."
            )
        return cls(
            model=model,
            table=likelihood.table,
            method=likelihood.method,
            loglik=loglik.value,
            loglik_error=likelihood.reported_error(loglik.error),
            parameters={name: Marginal(**estimate) for name, estimate in fixed.items()} | marginals,
            names=tuple(draws),
            covariance=np.atleast_2d(np.cov(x.reshape(-1, len(draws)).T)),
            level=level,
            notes=(*remarks, *notes),
            draws=draws,
            stats=stats,
            plans=plans,
            recheck=recheck,
        )

    @property
    def divergences(self) -> int:
        return int(self.stats["diverging"].sum())

    @property
    def r_hat(self) -> float:
        """The worst parameter's."""
        return float(np.max([self.parameters[name]["r_hat"] for name in self.names]))

    @property
    def ess(self) -> float:
        """The least effective sample size."""
        return float(np.min([self.parameters[name]["ess"] for name in self.names]))

    @property
    def facts(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("r_hat", "ess", "divergences", "plans", "recheck")}

    @property
    def remarks(self) -> dict[str, str]:
        chains, draws = self.stats["lp"].shape
        return {
            "draws": f"{chains} × {draws}, at least {self.ess:.0f} effective",
            "R-hat": f"at most {self.r_hat:.3f}",
            "divergences": str(self.divergences),
        }

    def to_arviz(self) -> Any:
        """The groups `posterior` and `sample_stats`: a `DataTree`, or for ArviZ before 1.0 an `InferenceData`."""
        convert = vars(arviz).get("from_datatree") if arviz.__version__.startswith("0.") else None
        return convert(self._tree()) if convert else self._tree()

    def _tree(self) -> xr.DataTree:
        stamp = {"format_version": FORMAT_VERSION}
        attrs = {"inference_library": "zakai", "inference_library_version": version("zakai"), **stamp}
        coords = dict(zip(("chain", "draw"), map(np.arange, self.stats["lp"].shape), strict=True))

        def group(arrays: Mapping[str, np.ndarray]) -> xr.Dataset:
            # A parameter may have the name of an axis.
            variables = {f"{name}_" if name in coords else name: (list(coords), a) for name, a in arrays.items()}
            return xr.Dataset(variables, coords, attrs)

        groups = {"posterior": group(self.draws), "sample_stats": group(self.stats)}
        return xr.DataTree.from_dict({"/": xr.Dataset(attrs=stamp), **groups})

    def _save_table(self, path: Path) -> None:
        if path.suffix.lower() != ".nc":
            return super()._save_table(path)
        save_netcdf(self._tree(), path)


def _marginal(draws: np.ndarray, level: float) -> Marginal:
    # R-hat needs two chains, which the halves of a single one supply.
    chains = draws if len(draws) > 1 else draws[0, : draws.size // 2 * 2].reshape(2, -1)
    data = xr.Dataset({"x": (("chain", "draw"), chains)})
    low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2]).tolist()
    r_hat, ess = (float(measure(data)["x"]) for measure in (arviz.rhat, arviz.ess))
    return Marginal(float(draws.mean()), float(draws.std(ddof=1)), "estimated", (low, high), r_hat, ess)
