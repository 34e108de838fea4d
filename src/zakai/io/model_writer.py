"""A copy of a model's file with other parameter values, and its comments and layout as they were."""

from pathlib import Path
from typing import Any

from zakai.errors import InputError
from zakai.io.model_file import load_model
from zakai.io.outputs import replacing
from zakai.model.model import Model


def write_values(model: Model, path: Path) -> None:
    import tomlkit

    source = Path(model.source)
    if not source.is_file() or (written := load_model(source).values).keys() != model.values.keys():
        raise InputError(f"{path}: a .toml file is a copy of the model's own file, and {source} is not that file.")
    document = tomlkit.parse(source.read_bytes().decode("utf-8-sig"))
    parameters: Any = document["parameters"]
    for name, value in model.values.items():
        if value != written[name]:
            table, key = (parameters[name], "value") if isinstance(parameters[name], dict) else (parameters, name)
            table[key] = float(value)
    with replacing(path) as draft:
        draft.write_bytes(tomlkit.dumps(document).encode())
