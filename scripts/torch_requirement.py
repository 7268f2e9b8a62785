"""For pyproject.toml: a wheel requires the release of torch that it is built against, the only one that it loads."""

import importlib.metadata
from collections.abc import Mapping


def dynamic_metadata(settings: Mapping[str, object], project: Mapping[str, object]) -> dict[str, list[str]]:
    major, minor = importlib.metadata.version("torch").split(".")[:2]
    return {"dependencies": [f"torch=={major}.{minor}.*"]}


def dynamic_wheel(settings: Mapping[str, object]) -> dict[str, bool]:
    """A wheel made from an sdist may meet another torch than the sdist did."""
    return {"dependencies": True}
