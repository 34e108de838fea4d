"""What a saved state holds. docs/streams.md lists the keys.

All but `shortcut` owe nothing to a method's inner workings, and are enough to go on from by planning anew. The shortcut
holds what the plans in use were made from, and the methods' own states. It makes a resumed stream agree with an
uninterrupted one to the last bit, and is passed over wherever the plans come out differently.
"""

from array import array
from dataclasses import fields
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from zakai.arguments import one_of
from zakai.core.hints import Hints, Lookout
from zakai.core.running_error import RunningError, Sums
from zakai.errors import InputError
from zakai.io.feed import Spelling
from zakai.io.states import read_state, unless_damaged
from zakai.model.fingerprint import difference
from zakai.numerics.precision import float64
from zakai.solvers import SOLVERS
from zakai.solvers.auto import configured
from zakai.streaming.checksum import Checksum
from zakai.streaming.planning import Planning, Setup
from zakai.streaming.series import Series
from zakai.streaming.series_filter import PlanInUse, SeriesFilter

if TYPE_CHECKING:
    from zakai.streaming.stream import Stream

LAYOUT = 1
"""Of the shortcut, which may change from release to release."""


@float64
def contents(stream: "Stream") -> dict[str, Any]:
    """Later rows leave them as they are."""
    filters = [series.filter for series in stream.each.values()]
    plannings = {
        planning: k for k, planning in enumerate(dict.fromkeys(own.current.planning for own in filters if own.current))
    }
    return {
        "model": stream.setup.identity,
        "options": _options(stream.setup),
        "auto": stream.setup.options.method == "auto",
        "rows": stream.rows,
        "sums": stream.sums,
        "moment_error": stream.worst,
        "spelling": stream.feed.spelling._asdict(),
        "notes": dict(stream.notes),
        "series": [
            {
                "label": label,
                "first": str(series.first),
                "last": str(series.last),
                "count": series.count,
                "opener": None if series.opener is None else np.array(series.opener),
                "history": own.entries(),
                "dropped": own.dropped,
                "start": own.start,
                "anchors": own.checkpoints,
                "closed": own.closed,
                "sums": own.sums,
            }
            for (label, series), own in zip(stream.each.items(), filters, strict=True)
        ],
        "shortcut": {
            "layout": LAYOUT,
            "bases": [(b.entries, b.checkpoints, b.aim, b.lasting, b.routine, b.signature) for b in plannings],
            "paces": [
                own.current and (own.next_checkpoints, plannings[own.current.planning], *_in_use(own.current))
                for own in filters
            ],
            "hints": [(planning.hints.span, planning.hints.depth) for planning in plannings],
            "lookouts": [own.lookout for own in filters],
        },
    }


def restore(stream: "Stream", path: Path) -> None:
    state, setup = read_state(path), stream.setup
    with unless_damaged(path):
        cause = difference(state["model"], setup.identity)
        if state["auto"] and setup.options.method == "auto" and not cause:
            # The release that began the stream made the choice.
            stream.method = one_of("method", state["options"]["method"], tuple(SOLVERS))
            vars(setup)["solver"] = configured(stream.method, setup.options)
        asked = _options(setup)
        for name in sorted(state["options"].keys() | asked.keys(), key=lambda name: (name != "method", name)):
            if not cause and state["options"].get(name) != asked.get(name):
                was, now = (given.get(name, "its default") for given in (state["options"], asked))
                cause = f"other options: {name} was {was}, and is {now}"
        if cause:
            raise InputError(f"{path}: this state was saved for {cause}. Name another file, or undo the change.")

        stream.rows, stream.sums, stream.worst = int(state["rows"]), Sums(*state["sums"]), float(state["moment_error"])
        stream.feed.spelling, stream.notes = Spelling(**state["spelling"]), dict(state["notes"])
        for saved in state["series"]:
            own = SeriesFilter(setup, array("d", saved["history"].ravel()), int(saved["start"]), list(saved["anchors"]))
            own.closed, own.sums = Sums(*saved["closed"]), Sums(*saved["sums"])
            if own.checkpoints:
                own.dropped = Checksum(*saved["dropped"]) if saved.get("dropped") else None
            stamps = Decimal(saved["first"]), Decimal(saved["last"])
            stream.each[saved["label"]] = Series(own, *stamps, int(saved["count"]), saved.get("opener"))

        if (shortcut := state["shortcut"])["layout"] == LAYOUT:
            plannings = [Planning(setup, *saved) for saved in shortcut["bases"]]
            for planning, (span, depth) in zip(plannings, shortcut.get("hints", ()), strict=False):
                planning.hints = Hints(span=tuple(span), depth=depth)
            for series, saved in zip(stream.each.values(), shortcut.get("lookouts", ()), strict=False):
                series.filter.lookout = Lookout(*saved)
            for series, saved in zip(stream.each.values(), shortcut["paces"], strict=True):
                if saved:
                    series.filter.next_checkpoints, k, states, (sums, *account, checks), *rest = saved
                    account = RunningError._make([Sums(*sums), *account, tuple(checks)])
                    series.filter.current = PlanInUse(
                        plannings[k], [state.tobytes() for state in states], account, *rest
                    )


def _in_use(current: PlanInUse) -> tuple[Any, ...]:
    return [np.frombuffer(state) for state in current.states], *current[2:]


def _options(setup: Setup) -> dict[str, Any]:
    """Those that are not at their default, so that a later release may add more."""
    given = ((field, _plain(getattr(setup.options, field.name))) for field in fields(setup.options))
    changed = {field.name: value for field, value in given if value != field.default}
    return changed | {"method": setup.solver.name, "history": setup.block}


def _plain(option: Any) -> Any:
    """An object of the user's, such as a family, is known only by its kind."""
    values = np.asarray(option)
    return values.tolist() if option is None or values.dtype != object else type(option).__name__
