"""Per-language constants, stored as `lang/<language code>/<name>.toml`.

Constants that apply to every language are stored under the code `xx`, as in spaCy.
"""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

MULTILINGUAL = "xx"

_RESOURCE_DIRECTORY = Path(__file__).parent


@cache
def load_resources(name: str) -> Mapping[str, Mapping[str, Any]]:
    """Load the resource `name` of every language that has it. The result is cached, so do not modify it.

    Args:
        name: The file name without `.toml`.

    Returns:
        The parsed files by language code, in alphabetical order. `xx` is included if it has the resource.
    """
    paths = sorted(_RESOURCE_DIRECTORY.glob(f"*/{name}.toml"))
    return {path.parent.name: tomllib.loads(path.read_text(encoding="utf-8")) for path in paths}


def load_resource(name: str, language: str = MULTILINGUAL) -> Mapping[str, Any]:
    """Load the resource `name` of one language. The result is cached, so do not modify it.

    Returns:
        The parsed file, or an empty mapping if `language` has none, as is usual for a custom model's language.
    """
    return load_resources(name).get(language, {})
