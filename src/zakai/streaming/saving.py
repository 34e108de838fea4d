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
from zakai.core.running_error import Sums, Tally
from zakai.errors import InputError
from zakai.io.feed import Spelling
from zakai.io.states import read_state, unless_damaged
from zakai.model.fingerprint import difference
from zakai.numerics.precision import float64
from zakai.solvers import SOLVERS
from zakai.solvers.auto import configured
from zakai.streaming.checksum import Checksum
from zakai.streaming.series import Series
from zakai.streaming.task import Basis, Task
from zakai.streaming.track import Pace, Track

if TYPE_CHECKING:
    from zakai.streaming.stream import Stream

LAYOUT = 1
"""Of the shortcut, which may change from release to release."""


@float64
def contents(stream: "Stream") -> dict[str, Any]:
    """Later rows leave them as they are."""
    tracks = [series.track for series in stream.each.values()]
    bases = {basis: k for k, basis in enumerate(dict.fromkeys(track.pace.basis for track in tracks if track.pace))}
    return {
        "model": stream.task.identity,
        "options": _options(stream.task),
        "auto": stream.task.options.method == "auto",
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
                "history": track.entries(),
                "dropped": track.dropped,
                "start": track.start,
                "anchors": track.checkpoints,
                "closed": track.closed,
                "sums": track.sums,
            }
            for (label, series), track in zip(stream.each.items(), tracks, strict=True)
        ],
        "shortcut": {
            "layout": LAYOUT,
            "bases": [(b.entries, b.checkpoints, b.aim, b.roomy, b.routine, b.signature) for b in bases],
            "paces": [track.pace and (track.marks, bases[track.pace.basis], *_pace(track.pace)) for track in tracks],
            "hints": [(basis.hints.span, basis.hints.depth) for basis in bases],
            "lookouts": [track.lookout for track in tracks],
        },
    }


def restore(stream: "Stream", path: Path) -> None:
    state, task = read_state(path), stream.task
    with unless_damaged(path):
        cause = difference(state["model"], task.identity)
        if state["auto"] and task.options.method == "auto" and not cause:
            # The release that began the stream made the choice.
            stream.method = one_of("method", state["options"]["method"], tuple(SOLVERS))
            vars(task)["solver"] = configured(stream.method, task.options)
        asked = _options(task)
        for name in sorted(state["options"].keys() | asked.keys(), key=lambda name: (name != "method", name)):
            if not cause and state["options"].get(name) != asked.get(name):
                was, now = (given.get(name, "its default") for given in (state["options"], asked))
                cause = f"other options: {name} was {was}, and is {now}"
        if cause:
            raise InputError(f"{path}: this state was saved for {cause}. Name another file, or undo the change.")

        stream.rows, stream.sums, stream.worst = int(state["rows"]), Sums(*state["sums"]), float(state["moment_error"])
        stream.feed.spelling, stream.notes = Spelling(**state["spelling"]), dict(state["notes"])
        for saved in state["series"]:
            track = Track(task, array("d", saved["history"].ravel()), int(saved["start"]), list(saved["anchors"]))
            track.closed, track.sums = Sums(*saved["closed"]), Sums(*saved["sums"])
            if track.checkpoints:
                track.dropped = Checksum(*saved["dropped"]) if saved.get("dropped") else None
            stamps = Decimal(saved["first"]), Decimal(saved["last"])
            stream.each[saved["label"]] = Series(track, *stamps, int(saved["count"]), saved.get("opener"))

        if (shortcut := state["shortcut"])["layout"] == LAYOUT:
            bases = [Basis(task, *saved) for saved in shortcut["bases"]]
            for basis, (span, depth) in zip(bases, shortcut.get("hints", ()), strict=False):
                basis.hints = Hints(span=tuple(span), depth=depth)
            for series, saved in zip(stream.each.values(), shortcut.get("lookouts", ()), strict=False):
                series.track.lookout = Lookout(*saved)
            for series, saved in zip(stream.each.values(), shortcut["paces"], strict=True):
                if saved:
                    series.track.marks, k, states, (sums, *tally, checks), *rest = saved
                    account = Tally._make([Sums(*sums), *tally, tuple(checks)])
                    series.track.pace = Pace(bases[k], [state.tobytes() for state in states], account, *rest)


def _pace(pace: Pace) -> tuple[Any, ...]:
    return [np.frombuffer(state) for state in pace.states], *pace[2:]


def _options(task: Task) -> dict[str, Any]:
    """Those that are not at their default, so that a later release may add more."""
    given = ((field, _plain(getattr(task.options, field.name))) for field in fields(task.options))
    changed = {field.name: value for field, value in given if value != field.default}
    return changed | {"method": task.solver.name, "history": task.block}


def _plain(option: Any) -> Any:
    """An object of the user's, such as a family, is known only by its kind."""
    values = np.asarray(option)
    return values.tolist() if option is None or values.dtype != object else type(option).__name__
