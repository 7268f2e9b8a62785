import pytest

pytest.register_assert_rewrite("embedding_jobs", "jobs", "preference_jobs", "program")

import program  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    """Keeps the tests' tokens out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDFIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shardfit():
    """shardfit(*args, env=None, check=True, cwd=None, timeout=120) -> CompletedProcess, with its output as text."""
    if not program.PROGRAM.exists():
        pytest.fail(f"{program.PROGRAM} is missing. Run `make build`.", pytrace=False)
    return program.run


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    """Tiny models and data sets, made once. Tests that damage one work on a copy."""
    from tiny import Assets  # Importing transformers takes seconds, which tests without models need not pay.

    return Assets(tmp_path_factory.mktemp("assets"))


@pytest.fixture
def make_job(shardfit, assets, tmp_path_factory):
    """make_job(model="llama", ranks=1, stage=None, ...) -> jobs.Job, in a folder of its own."""
    from jobs import Job

    return lambda *args, **keys: Job(assets, tmp_path_factory.mktemp("job"), *args, **keys)
