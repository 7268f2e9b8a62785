"""Times `shardfit plan` on rows with an image each, and on ten times as many, with the peak memory of its processes."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from measuring import PROGRAM, usage_of

ROOT = Path(__file__).resolve().parents[1]
KINDS = 50  # Of photo. Each is read anew for every row that has it.


def write_photos(folder: Path) -> None:
    draw = random.Random(0)
    for number in range(KINDS):
        blotches = Image.frombytes("RGB", (80, 60), draw.randbytes(80 * 60 * 3))
        blotches.resize((draw.randint(300, 1000), draw.randint(300, 800))).save(folder / f"{number}.jpg", quality=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000, help="of the smaller file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, ROOT / "examples/vision/make.py", folder], check=True)
        write_photos(folder)
        for count in (arguments.images, 10 * arguments.images):
            rows = ({"query": "What is it?", "response": "Blots.", "image": f"{n % KINDS}.jpg"} for n in range(count))
            (folder / "photos.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            job = ["model_name_or_path=base", "dataset=photos.jsonl", "template=qwen2_vl", "use_cpu=true"]
            usage = usage_of([PROGRAM, "plan", *job], folder, {"SHARDFIT_CACHE": str(folder / "cache")})
            print(f"{count:,} images: {usage.seconds:.1f} s, {usage.mib} MiB", flush=True)


if __name__ == "__main__":
    main()
