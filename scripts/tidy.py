"""Runs clang-tidy in parallel on the C++ in fuzz/, src/ and tests/cpp/, and remembers what passed.

It checks the units that the build compiles, which are mostly whole folders. Each takes seconds. A pass is therefore
recorded in ~/.cache/shardfit/tidy under a hash of the tool's version, its settings, the flags, the source and the
project headers that it includes. The checkout's path is no part of the hash, so a fresh clone starts warm. Library
headers are no part of it either: after upgrading a library, delete that folder.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardfit/tidy"
TIDY = shutil.which("clang-tidy-22") or "clang-tidy"
INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def parsing_flags(command: str) -> list[str]:
    """Of a g++ command, what changes how the source reads. Warnings and code generation are left to g++."""
    flags = []
    words = iter(shlex.split(command))
    for word in words:
        if word in ("-isystem", "-include", "-I", "-D"):
            flags += [word, next(words)]
        elif word.startswith(("-I", "-D", "-U", "-O", "-std=", "-m", "-fopenmp", "-pthread", "--sysroot=")):
            flags.append(word)
    return flags


def read_flags(build: Path) -> dict[Path, list[str]]:
    entries = json.loads((build / "compile_commands.json").read_text())
    return {Path(entry["file"]).resolve(): parsing_flags(entry["command"]) for entry in entries}


def project_files(source: Path) -> list[Path]:
    """The source and every project header that it may include, whatever conditions surround the include."""
    found = [source]
    for file in found:
        for name in INCLUDE.findall(file.read_bytes()):
            for folder in (file.parent, ROOT / "src", ROOT / "src/engine", ROOT / "tests/cpp"):
                header = (folder / name.decode()).resolve()
                if header.is_file() and header.is_relative_to(ROOT) and header not in found:
                    found.append(header)
    return found


def fingerprint(source: Path, flags: list[str], version: str) -> str:
    settings = [folder / ".clang-tidy" for folder in source.parents if folder.is_relative_to(ROOT)]
    digest = hashlib.sha256(json.dumps([version, flags]).replace(str(ROOT), "").encode())
    for file in [*filter(Path.exists, settings), *project_files(source)]:
        content = file.read_bytes().replace(bytes(ROOT), b"")
        digest.update(f"\0{file.relative_to(ROOT)}\0{len(content)}\0".encode() + content)
    return digest.hexdigest()


def check(source: Path, flags: list[str], version: str) -> bool:
    key = fingerprint(source, flags, version)
    if (CACHE / key).exists():
        return True
    result = subprocess.run([TIDY, "--quiet", str(source), "--", *flags, "-w"], capture_output=True, text=True)
    passed = result.returncode == 0
    findings = "" if passed else result.stdout + result.stderr
    print(f"clang-tidy {source.relative_to(ROOT)}\n{findings}", end="", flush=True)
    if passed and key == fingerprint(source, flags, version):  # It may have been edited meanwhile.
        (CACHE / key).touch()
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", type=Path, help="default: every .cc file in fuzz/, src/ and tests/cpp/")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()

    everything = sorted(source for folder in ("fuzz", "src", "tests/cpp") for source in ROOT.glob(f"{folder}/**/*.cc"))
    sources = [source.resolve() for source in arguments.sources or everything]
    flags = read_flags(ROOT / "build")
    unit_of = {file: unit for unit in flags for file in project_files(unit)}
    for source in sources:
        if source not in unit_of:
            print(f"note: {source} is not part of this build, so it is not checked", file=sys.stderr)
    units = sorted({unit_of[source] for source in sources if source in unit_of})

    banner = subprocess.run([TIDY, "--version"], capture_output=True, text=True, check=True).stdout
    version = "".join(line for line in banner.splitlines() if "version" in line)  # Other lines name the processor.
    CACHE.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        passes = list(pool.map(lambda unit: check(unit, flags[unit], version), units))
    print(f"clang-tidy: {sum(passes)} of {len(passes)} units are clean")
    return 0 if all(passes) else 1


if __name__ == "__main__":
    sys.exit(main())
