"""Which rows of a long table to plan on."""

import numpy as np

from zakai.model.table import Steps


def extremes_first(rows: Steps, size: int) -> np.ndarray | slice:
    """An order of the rows whose first `size` hold the short series with the most extreme values.

    The first row of a series meets the prior, so among many it takes the law further out than any other row does.
    """
    if not rows.starts_series[1:].any():
        return slice(None)
    series = np.cumsum(rows.starts_series) - 1
    starts = np.flatnonzero(rows.starts_series)
    short = np.diff(starts, append=len(series)) <= size / 4
    picked = []
    for among in (starts, slice(None)):
        for column in (*rows.y.T, *rows.inputs.T, rows.dt):
            values = column[among]
            if np.nanmax(values, initial=-np.inf) > np.nanmin(values, initial=np.inf):
                picked += series[among][[np.nanargmin(values), np.nanargmax(values)]].tolist()
    ahead = (np.isin(np.arange(len(starts)), picked) & short)[series]
    return np.append(np.flatnonzero(ahead), np.flatnonzero(~ahead))
