"""From a feed of text to lines of JSON, so that a kill at any moment loses no line and counts no row twice.

Lines are written to the lock file, then the state is saved, then they are printed, and then the lock file is emptied.
So every row that was printed is in the state, and the next run prints any lines that this one may not have.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

from zakai.errors import DataError, ZakaiError
from zakai.io.feed import Reading
from zakai.io.lines import Header, Lines
from zakai.io.states import post, write_state
from zakai.streaming import saving
from zakai.streaming.stream import Admitted, Stream, Update

PATIENCE = 0.5
"""While more rows wait, the state is saved after so many seconds, or ten times as long as saving takes."""

CUT_SHORT = (
    "was used with other cells. This line has no line break, so it may be cut short: add one to correct the row."
)


class Relay:
    """`read` gives the feed's next bytes, `emit` prints, and `outbox` is the lock file if there is a state."""

    def __init__(
        self, stream: Stream, read: Callable[[], bytes], emit: Callable[[str], Any], outbox: IO[bytes] | None
    ) -> None:
        self.stream, self.read, self.emit, self.outbox = stream, read, emit, outbox
        self.unsent, self.due = list[str](), 0.0
        self.corrections: dict[str | None, list[Admitted]] = {}  # each series' are used together, which is quicker

    def run(self) -> str | None:
        """Returns a note for the user, if there is one."""
        stream, notes = self.stream, self.stream.notes
        self._resend()
        known = Header(*notes["header"]) if "header" in notes else None
        feed = stream.feed
        lines = Lines(self._waited, feed.wanted, feed.source, feed.layout.encoding, known, self._readable)
        try:
            for header, fields, line in lines:
                notes["header"] = header
                if (row := stream.admit(header.names, fields, line, header.separator)) is None:
                    continue
                if row.corrects is not None:
                    if not lines.ended:
                        feed.refuse_time(row.reading, CUT_SHORT)
                    self.corrections.setdefault(row.reading.label, []).append(row)
                    continue
                told = not self._revise() and row.told
                if not lines.ended:
                    return self._draft(header, fields, row.reading, told)
                self._tell(stream.take(row.reading), told)
            self._revise()
        except ZakaiError:
            self._flush()
            raise
        self._flush()
        return None

    def _readable(self, header: Header, fields: list[str]) -> bool:
        with suppress(DataError):
            return len(fields) == len(header.names) and bool(
                self.stream.feed.read(header.names, fields, 0, 0, header.separator)
            )
        return False

    def _waited(self) -> bytes:
        self._revise()
        self._flush()
        return self.read()

    def _revise(self) -> bool:
        """Use any corrections, and say whether there were some."""
        corrections, self.corrections = self.corrections, {}
        for rows in corrections.values():
            self._tell(self.stream.revise(rows), False)
        return bool(corrections)

    def _tell(self, update: Update, told: bool) -> None:
        self.unsent.append("" if told else _line(update))
        if self.outbox is None or time.monotonic() > self.due:
            self._flush()

    def _flush(self) -> None:
        if not self.unsent:
            return
        text, began, self.unsent = "".join(self.unsent), time.monotonic(), []
        if self.outbox:
            post(self.outbox, text)
            self.stream.save()
        self.due = time.monotonic() + max(PATIENCE, 10 * (time.monotonic() - began))
        self._send(text)

    def _send(self, text: str) -> None:
        self.emit(text)
        if self.outbox:
            self.outbox.truncate(0)

    def _resend(self) -> None:
        """The lines of a run that was killed after it had saved their rows."""
        if self.outbox:
            self.outbox.seek(0)
            text, saved = self.outbox.read().decode(errors="replace"), False
            with suppress(ValueError, LookupError, TypeError):
                last = json.loads(text.splitlines()[-1])
                saved = text.endswith("\n") and (last["rows"], last["loglik"]) == (self.stream.rows, self.stream.loglik)
            self._send(text if saved or text in self.stream.notes.get("draft", ())[3:] else "")

    def _draft(self, header: Header, fields: list[str], reading: Reading, told: bool) -> str:
        """A last line with no line break may be cut short. It is answered, but saved only as text."""
        self._flush()
        before = saving.contents(self.stream) if self.outbox else {}
        text = _line(self.stream.take(reading)) * (not told)
        if self.outbox and self.stream.path:
            post(self.outbox, text)
            write_state(self.stream.path, before | {"notes": {"header": header, "draft": [*header, fields, text]}})
        self._send(text)
        return f"{self.stream.feed.source}, line {reading.line} has no line break, so it may have been cut short."


def _line(update: Update) -> str:
    return json.dumps(update.to_dict(), allow_nan=False) + "\n"
