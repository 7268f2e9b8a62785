"""The wheel in an empty venv, and `cmake --install`. `make test` builds the wheel first."""

import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

import oracle
import program

TORCH_SITE = Path(torch.__file__).parents[1]
TORCH_RELEASE = ".".join(torch.__version__.split(".")[:2])
SYSTEM_LIBRARIES = re.compile(r"ld-linux.*|lib(c|m|dl|rt|util|pthread|resolv|nss_\w+|gcc_s|stdc\+\+)\.so.*")


def run(*words, cwd=None, check=True, **variables):
    """With none of this process's variables, which might lead back to the checkout."""
    env = {"PATH": "/usr/bin:/bin", "HF_HUB_OFFLINE": "1", "SHARDFIT_CACHE": os.environ["SHARDFIT_CACHE"], **variables}
    result = subprocess.run(words, env=env, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def site_of(prefix):
    return next(prefix.glob("lib/python*/site-packages"))


def venv_with_wheel(prefix):
    wheels = list(program.ROOT.glob("dist/shardfit-*.whl"))
    if not wheels:
        pytest.fail("there is no wheel in dist/. Run `make wheel`.", pytrace=False)
    venv.create(prefix, symlinks=True)
    run(sys.executable, "-m", "pip", "--python", prefix / "bin/python", "install", "--no-deps", "--no-index", *wheels)
    return prefix


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Borrows torch, which saves gigabytes."""
    prefix = venv_with_wheel(tmp_path_factory.mktemp("a venv"))
    (site_of(prefix) / "borrowed.pth").write_text(f"{TORCH_SITE}\n")
    return prefix


def test_the_wheel_trains_with_nothing_but_torch_and_the_c_library(installed, make_job, tmp_path):
    job = make_job(ranks=2, stage=3)
    trace = {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(tmp_path / "loader")}
    run(installed / "bin/shardfit", *map(str, job.arguments("train")), cwd=tmp_path, **trace)
    assert len(job.logged("loss")) == 5 and job.has_model()

    lines = "".join(file.read_text() for file in tmp_path.glob("loader.*"))
    loaded = {Path(os.path.normpath(path)) for path in re.findall(r"calling init: (.+)", lines)}
    assert {installed / "lib/shardfit/libshardfit_engine.so", TORCH_SITE / "torch/lib/libtorch_cpu.so"} <= loaded
    foreign = [path for path in loaded if not path.is_relative_to(installed) and not path.is_relative_to(TORCH_SITE)]
    assert [path for path in foreign if not SYSTEM_LIBRARIES.fullmatch(path.name)] == []
    assert not any("python" in path.name for path in loaded)


def test_the_wheel_trains_under_torchrun(installed, make_job, tmp_path):
    job = make_job(ranks=2, stage=3)
    launcher = [installed / "bin/python", *program.TORCHRUN[1:], "--nproc-per-node", "2", "--no-python"]
    run(*launcher, "shardfit", "train", job.file, "--device", "cpu", cwd=tmp_path, PATH=str(installed / "bin"))
    assert len(job.read("train_results.json")["rank_tokens"]) == 2


def test_the_wheel_stands_in_for_deepspeed_without_taking_its_name(installed, tmp_path):
    script = program.ROOT / "examples/deepspeed/reverse.py"
    words = [installed / "bin/shardfit", "run", "--device", "cpu", "--nproc", "2", script, "--steps", "2"]
    assert "step 2:" in run(*words, cwd=tmp_path, PATH=str(installed / "bin")).stdout
    assert list(site_of(installed).glob("deepspeed*")) == []
    code = "import shardfit, sys; shardfit.replace_deepspeed(); print(sys.path[0])"
    assert run(installed / "bin/python", "-c", code).stdout == f"{installed}/lib/shardfit/deepspeed_api\n"


def test_the_wheel_has_the_package_and_completion(installed, make_job, tmp_path):
    job = make_job()
    script = "import shardfit as s, sys; print(s.__version__, len(s.train(sys.argv[1], device='cpu').log_history))"
    version, entries = run(installed / "bin/python", "-c", script, job.file, cwd=tmp_path).stdout.split()
    assert int(entries) == 6
    assert run(installed / "bin/python", "-m", "shardfit", "--version", cwd=tmp_path).stdout == f"shardfit {version}\n"
    assert (site_of(installed) / "shardfit/py.typed").exists()
    assert "complete -o" in (installed / "share/bash-completion/completions/shardfit").read_text()
    cuda = "lib/shardfit/libshardfit_cuda.so"
    assert (installed / cuda).exists() == (program.ROOT / "build" / Path(cuda).name).exists()


@pytest.mark.parametrize(("version", "required"), [("2.11.0", "torch==2.11.*"), ("2.16.1+cu132", "torch==2.16.*")])
def test_a_wheel_requires_the_torch_that_it_is_built_against(tmp_path, version, required):
    (tmp_path / f"torch-{version}.dist-info").mkdir()
    (tmp_path / f"torch-{version}.dist-info/METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    script = "import sys, scikit_build_core.build as b; print(b.prepare_metadata_for_build_wheel(sys.argv[1]))"
    made = run(sys.executable, "-c", script, tmp_path, cwd=program.ROOT, PYTHONPATH=str(tmp_path)).stdout.split()[-1]
    needs = re.findall(r"^Requires-Dist: (.+)", (tmp_path / made / "METADATA").read_text(), re.MULTILINE)
    assert [need for need in needs if need.startswith("torch")] == [required]
    assert any(need.startswith("jinja2") for need in needs)


def test_a_missing_or_wrong_torch_is_named(make_job, tmp_path):
    prefix = venv_with_wheel(tmp_path / "venv")
    job = make_job()
    assert run(prefix / "bin/shardfit", "plan", job.file).stdout  # Needs no torch.

    def refusal(**variables):
        result = run(prefix / "bin/shardfit", "train", job.file, "--device", "cpu", check=False, **variables)
        assert result.returncode == 2
        return program.only_error(result)

    assert f"needs torch {TORCH_RELEASE}, but found no torch. Run `pip install 'torch=={TORCH_RELEASE}.*'`" in refusal()
    (site_of(prefix) / "torch").mkdir()
    (site_of(prefix) / "torch/version.py").write_text("__version__ = '2.1.2+cu121'\n")
    assert f'{site_of(prefix)}/torch is version "2.1.2+cu121"' in refusal()
    assert "SHARDFIT_TORCH" in refusal(SHARDFIT_TORCH=str(tmp_path))
    run(prefix / "bin/shardfit", "train", job.file, "--device", "cpu", SHARDFIT_TORCH=str(TORCH_SITE / "torch"))
    assert job.has_model()


def test_cmake_installs_a_program_and_a_package_that_can_be_moved(make_job, tmp_path):
    subprocess.run(["cmake", "--install", program.ROOT / "build", "--prefix", tmp_path / "first"], check=True)
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    job = make_job()
    run(prefix / "bin/shardfit", "train", job.file, "--device", "cpu")

    source, build = program.ROOT / "tests/consumer", tmp_path / "build"
    subprocess.run(["cmake", "-S", source, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    again = make_job()
    printed = run(
        build / "consumer", again.file, "--device", "cpu", SHARDFIT_MODULES=str(prefix / "lib/shardfit")
    ).stdout
    assert int(printed) == oracle.load(job.output).num_parameters()
    assert again.logged("loss") == job.logged("loss")
