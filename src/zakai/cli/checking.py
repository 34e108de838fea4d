"""The command `check`."""

from typing import Annotated, Any

from typer import Option

import zakai
from zakai.cli.app import command
from zakai.cli.options import FILTERING, DataPath, ModelPath, count


@command("How far an approximate filter is from the optimal one.", FILTERING)
def check(
    model: ModelPath,
    data: DataPath,
    method: Annotated[str, Option("--method", metavar="NAME", help="ekf, ukf, laplace, projection, enkf or particle.")],
    reference: Annotated[
        str, Option("--reference", metavar="NAME", help="Compare with: auto, grid, probe or projection.")
    ] = "auto",
    probes: Annotated[int | None, count("--probes", "Probe at most so many rows.")] = None,
    scouts: Annotated[int | None, count("--scouts", "Give the scout at most so many particles.")] = None,
    simulated: Annotated[int | None, count("--simulated", "Rows to simulate for the budget; 0 for none.")] = None,
    **options: Any,
) -> Any:
    """Measure an approximate filter's error on DATA, find where it lost a mode, and give the proven bounds.

    Up to three states it is compared with the grid. Beyond, a probe follows its residuals and particles scout for what
    it cannot see.
    """
    caps = {"probes": probes, "scouts": scouts, "simulated": simulated}
    return zakai.check(model, data, method=method, reference=reference, **caps, **options)
