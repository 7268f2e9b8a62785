"""What an upload sends and removes, on any hub."""

import re
from pathlib import Path

from . import InputError

# These files of an earlier upload would hide the new ones, or be mixed with them. The repository's history keeps them.
# There is no star here, since it matches a slash too.
EARLIER = [
    "config.json",
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "adapter_config.json",
    "adapter_model.safetensors",
    "shardfit_rope_scaling.json",
    "shardfit_base_adapters.json",
    "shardfit_embedding.json",
    "modules.json",
    "value_head.safetensors",
    "chat_template.jinja",
    "model-f16.gguf",
    "model-bf16.gguf",
    "model-q8_0.gguf",
    "Modelfile",
]


def public_refusal(repository: str) -> InputError:
    return InputError(
        f"{repository}: this repository is public. To publish the model there, set hub_private_repo to false. "
        "Otherwise give another hub_model_id."
    )


def without_other_code(folder: Path, files: list[str]) -> list[str]:
    """A result has all Python files of its base's folder, a user's scripts too. The model's own are those that an
    auto_map names, and those that they import."""

    def text_of(name: str) -> str:
        return (folder / name).read_text(encoding="utf-8", errors="replace")

    configs = "".join(text_of(name) for name in files if name.endswith("config.json"))
    maps = "".join(re.findall(r'"auto_map"\s*:\s*(?:\{[^}]*|\[[^]]*)', configs))
    modules, needed = re.findall(r'(\w+)\.\w+"', maps), set()
    while modules:
        name = f"{modules.pop()}.py"
        if name in files and name not in needed:
            needed.add(name)
            for line in re.findall(r"^\s*from\s+\.(.*)", text_of(name), re.MULTILINE):
                modules += re.findall(r"\w+", line)
    return [name for name in files if name in needed or not name.endswith(".py")]
