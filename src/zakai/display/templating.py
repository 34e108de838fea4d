"""The templates in `web`. Whatever they print is escaped, unless it is `Markup`."""

import re
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066\u2067\ud800-\udfff]")
_LETTER = "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]"
_RIGHT_TO_LEFT = re.compile(f"{_LETTER}+(?:[ _\u200c]+{_LETTER}+)*")


def _contained(value: Any) -> Any:
    """Keep a name from turning the words and numbers around it back to front."""
    if not isinstance(value, str):
        return value
    text = _CONTROLS.sub("\ufffd", value)
    return Markup(text) if isinstance(value, Markup) else _RIGHT_TO_LEFT.sub("\u2068\\g<0>\u2069", text)


_TEMPLATES = Environment(
    loader=PackageLoader("zakai.display", "web"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_contained,
    trim_blocks=True,
    lstrip_blocks=True,
)


def fill(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)


def asset(*names: str) -> Markup:
    """The text of some of the package's own style sheets or scripts."""
    return Markup("".join(files("zakai.display").joinpath("web", name).read_text("utf-8") for name in names))
