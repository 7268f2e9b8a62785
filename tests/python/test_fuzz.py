"""Keeps the fuzz targets working between runs of `make fuzz`."""

import subprocess

import pytest

import program
import seeds


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    seeds.write_seeds(folder)
    return folder


@pytest.mark.parametrize("target", seeds.TARGETS)
def test_the_seeds_get_past_the_parser(corpus, target):
    """A fuzzer whose seeds are all refused at the door would run clean, and show nothing."""
    files = sorted((corpus / target).iterdir())
    replay = program.ROOT / f"build/tests/fuzz/fuzz_{target}"
    result = subprocess.run([replay, *files], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert files
    assert result.stdout.splitlines() == [f"{file}: accepted" for file in files]
