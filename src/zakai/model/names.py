"""Help with a name that is not known."""

from collections.abc import Iterable
from difflib import get_close_matches


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name or, failing that, lists a few."""
    known = list(known)
    folded = {candidate.casefold(): candidate for candidate in reversed(known)}
    if close := get_close_matches(str(name)[:100].casefold(), folded, n=1):
        return f"Did you mean {folded[close[0]]!r}?"
    if not known:
        return "There are none."
    return f"Known: {', '.join(known[:12])}{', ...' if len(known) > 12 else '.'}"
