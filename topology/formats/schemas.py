"""Locates and loads the files in `schemas/`."""

import json
from pathlib import Path
from typing import Any

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def find_data_directory(name: str) -> Path:
    """Return the data directory `name`, which is inside the package in a wheel, and next to it in a checkout."""
    packaged_directory = _PACKAGE_DIRECTORY / name
    return packaged_directory if packaged_directory.is_dir() else _PACKAGE_DIRECTORY.parent / name


def load_schema(name: str) -> Any:
    return json.loads((find_data_directory("schemas") / name).read_bytes())
