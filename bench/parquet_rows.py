"""Times `shardfit plan` on a Parquet file and on two of ten times its size, with the peak memory of its processes.

One has ten times the rows, and the other rows of ten times the length.
"""

import argparse
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

ROOT = Path(__file__).resolve().parents[1]
DISTINCT = 20_000  # Rows. Their text outgrows Parquet's dictionary, so it is stored as any other.


def write_rows(path: Path, count: int, length: int) -> None:
    """As one row group, which is the worst case for memory. `length` is a cell's words."""
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=draw.randint(2, 9))) for _ in range(5000)]
    cells = pa.array(" ".join(draw.choices(words, k=length)) for _ in range(DISTINCT))
    part = pa.table({"query": cells, "response": cells[::-1]})
    whole = pa.concat_tables([part] * -(-count // DISTINCT)).slice(0, count)
    parquet.write_table(whole, path, row_group_size=count)


def peak_mib(process: int) -> float:
    """Without the pages of files, which the system takes back. 0 once the process has gone."""
    try:
        lines = Path(f"/proc/{process}/status").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def measure(program: Path, model: Path, rows: Path) -> str:
    command = [program, "plan", "--model_name_or_path", model, "--template", "empty", "--dataset", rows, "--use_cpu"]
    command += ["--cutoff_len", "8192"]
    environment = {**os.environ, "SHARDFIT_CACHE": str(rows.parent / "cache")}
    start, own, companion = time.perf_counter(), 0.0, 0.0
    with subprocess.Popen(list(map(str, command)), env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            own = max(own, peak_mib(process.pid))
            companion = max(companion, sum(peak_mib(int(child)) for child in children))
            time.sleep(0.002)  # The peak lasts only while the plan is made.
    if process.returncode != 0:
        raise SystemExit(process.returncode)
    size = rows.stat().st_size / 2**20
    return f"{size:.0f} MiB in {time.perf_counter() - start:.1f} s; program {own:.0f} MiB, Python {companion:.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=ROOT / "build/shardfit")
    parser.add_argument("--model", type=Path, default=ROOT / "tests/fixtures/checkpoint-v1/model")
    parser.add_argument("--rows", type=int, default=100_000, help="of the smaller file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for count, length in ((arguments.rows, 20), (arguments.rows, 200), (10 * arguments.rows, 20)):
            rows = Path(folder) / "rows.parquet"
            write_rows(rows, count, length)
            print(
                f"{count:,} rows of {2 * length} words: {measure(arguments.program, arguments.model, rows)}", flush=True
            )


if __name__ == "__main__":
    main()
