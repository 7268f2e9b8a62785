"""Makes the folder of `make gpu-check`: the installed program, the op tests and timer, and check.py."""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
MOST_BYTES = 64 * 2**20
# What every Linux has, and what comes with torch.
PROVIDED = re.compile(r"/lib(c|m|dl|rt|pthread|stdc\+\+|gcc_s)\.so|/ld-linux|/(torch|nvidia/\w+)/lib/")


def needed_libraries(program: Path) -> list[Path]:
    listing = subprocess.run(["ldd", program], capture_output=True, text=True, check=True).stdout
    return [Path(path) for path in re.findall(r"=> (/.*) \(0x", listing) if not PROVIDED.search(path)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    folder: Path = options.folder.resolve()
    if (folder / "check.py").exists():  # An earlier one. Its results stay.
        for part in ("bin", "lib"):
            shutil.rmtree(folder / part, ignore_errors=True)

    install = ["cmake", "--install", options.build, "--prefix", folder, "--component", "program", "--strip"]
    subprocess.run(install, check=True, stdout=subprocess.DEVNULL)
    for name in ("ops_test", "op_times"):
        program = options.build / "tests/cpp" / name
        subprocess.run(["strip", "-o", folder / "bin" / name, program], check=True)
        for library in needed_libraries(program):
            if not (folder / "lib/shardfit" / library.name).exists():
                shutil.copy(library, folder / "lib/shardfit")
    for script in HERE.glob("*.py"):
        if script.name != Path(__file__).name:
            shutil.copy(script, folder)

    if not (folder / "lib/shardfit/libshardfit_cuda.so").exists():
        print("warning: this build has no CUDA, so the folder runs only with --device cpu", file=sys.stderr)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file() and not file.is_symlink())
    print(f"{folder} has {size / 2**20:.0f} MiB. Copy it to a machine with a GPU and this torch, and run its check.py.")
    if size >= MOST_BYTES:
        print(f"error: that is not under {MOST_BYTES / 2**20:.0f} MiB", file=sys.stderr)
    return int(size >= MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
