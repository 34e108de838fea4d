"""What to say when an optional dependency is missing."""

import json
from importlib.metadata import distributions
from urllib.parse import urlsplit
from urllib.request import url2pathname

from zakai.errors import InputError


def missing(extra: str, need: str) -> InputError:
    """The error that states a `need`, and how to install the extra from where this copy came: no index has it."""
    record = next((found.read_text("direct_url.json") for found in distributions(name="zakai")), None)
    return InputError(f"{need}: {_command(extra, json.loads(record) if record else {})}")


def _command(extra: str, origin: dict) -> str:
    """`origin` is the installer's record, by PEP 610."""
    if "url" not in origin:
        return f'in a clone of zakai, run pip install ".[{extra}]"'
    url = origin["url"]
    if origin.get("dir_info", {}).get("editable"):
        return f'pip install -e "{url2pathname(urlsplit(url).path)}[{extra}]"'
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f'pip install "zakai[{extra}] @ {url}"'
