"""Random models of Qwen2.5-VL's shapes, and rows with pictures to train them on."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import random_qwen
from random_qwen import Shape

PATCH, TOKEN_SIDE = 14, 28  # Pixels.
MARKS = ("vision_start_token_id", "vision_end_token_id", "image_token_id")


@dataclass(frozen=True)
class Seeing(Shape):
    tower_hidden: int = 1280
    tower_mlp: int = 3420
    depth: int = 32
    tower_heads: int = 16

    def tensors(self) -> dict[str, tuple[int, ...]]:
        hidden, joined = self.tower_hidden, 4 * self.tower_hidden
        block = {"attn.qkv": (3 * hidden, hidden), "attn.proj": (hidden, hidden)}
        block |= {f"mlp.{part}_proj": (self.tower_mlp, hidden) for part in ("gate", "up")}
        block |= {"mlp.down_proj": (hidden, self.tower_mlp)}
        linears = {f"blocks.{i}.{name}": sizes for i in range(self.depth) for name, sizes in block.items()}
        linears |= {"merger.mlp.0": (joined, joined), "merger.mlp.2": (self.hidden, joined)}
        norms = ["merger.ln_q", *(f"blocks.{i}.norm{n}" for i in range(self.depth) for n in (1, 2))]
        return {
            **super().tensors(),
            "visual.patch_embed.proj.weight": (hidden, 3, 2, PATCH, PATCH),
            **{f"visual.{name}.weight": sizes for name, sizes in linears.items()},
            **{f"visual.{name}.bias": sizes[:1] for name, sizes in linears.items()},
            **{f"visual.{name}.weight": (hidden,) for name in norms},
        }

    def config(self) -> dict[str, object]:
        """The last letters stand for the marks of images."""
        eighth = self.hidden // self.heads // 16
        vision = {"depth": self.depth, "hidden_size": self.tower_hidden, "intermediate_size": self.tower_mlp}
        vision |= {"num_heads": self.tower_heads, "out_hidden_size": self.hidden}
        return super().config() | {
            "architectures": ["Qwen2_5_VLForConditionalGeneration"],
            "model_type": "qwen2_5_vl",
            "rope_scaling": {"type": "mrope", "mrope_section": [2 * eighth, 3 * eighth, 3 * eighth]},
            "vision_config": {**vision, "fullatt_block_indexes": list(range(self.depth - 1, -1, -8))},
            **{mark: self.vocabulary - 2 - index for index, mark in enumerate(MARKS)},
        }

    def centre(self, name: str) -> float:
        return float(name.endswith(("norm.weight", "norm1.weight", "norm2.weight", "ln_q.weight")))


SHAPES = {
    "Qwen2.5-VL-3B": Seeing(2048, 11008, 36, 16, 2, 151936, tied=True),
    "200M": Seeing(1024, 3584, 8, 8, 2, 16384, tied=True, tower_hidden=768, tower_mlp=2048, depth=8, tower_heads=12),
    "tiny": Seeing(128, 344, 2, 4, 2, 1501, tied=True, tower_hidden=160, tower_mlp=212, depth=3, tower_heads=2),
}


def write_model(shape: Seeing, folder: Path) -> None:
    random_qwen.write_model(shape, folder)
    limits = {"min_pixels": 4 * TOKEN_SIDE**2, "max_pixels": 16384 * TOKEN_SIDE**2}
    processor = {"image_processor_type": "Qwen2VLImageProcessor", **limits}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def write_rows(shape: Seeing, rows: list[list[tuple[int, int]]], answer_tokens: int, folder: Path) -> None:
    """Each row has JPEGs of those widths and heights, with about as much detail as photos."""
    from PIL import Image  # Only the parts with images need it.

    folder.mkdir(parents=True)
    letters, draws = random_qwen.letters_of(shape)[: -len(MARKS)], random.Random(2)
    lines = []
    for row, sizes in enumerate(rows):
        files = [f"{row}-{index}.jpg" for index in range(len(sizes))]
        for file, (width, height) in zip(files, sizes, strict=True):
            coarse = (width // 4, height // 4)
            noise = Image.frombytes("RGB", coarse, draws.randbytes(3 * coarse[0] * coarse[1]))
            noise.resize((width, height)).save(folder / file)
        question, answer = ("".join(draws.choices(letters, k=count)) for count in (12, answer_tokens))
        lines.append({"instruction": "<image>" * len(files) + question, "output": answer, "images": files})
    (folder / "rows.json").write_text(json.dumps(lines))
    columns = {"prompt": "instruction", "response": "output", "images": "images"}
    info = {random_qwen.DATASET: {"file_name": "rows.json", "columns": columns}}
    (folder / "dataset_info.json").write_text(json.dumps(info))
