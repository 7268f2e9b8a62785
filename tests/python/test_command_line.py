"""Help, completion in real shells, and color."""

import os
import pty
import re
import shutil
import subprocess

import pytest

import program

ON_PATH = {**os.environ, "PATH": f"{program.PROGRAM.parent}:{os.environ['PATH']}"}

# What has been typed, and all that should then be offered.
COMPLETIONS = {
    "shardfit pl": ["plan"],
    "shardfit train job.yaml --cutoff": ["--cutoff_len"],
    "shardfit plan sft --tuner_t": ["--tuner_type"],
    "shardfit plan --tuner_t": [],
    "shardfit plan --orig": ["--origins"],
    "shardfit train --placement ": ["auto", "exact"],
    "shardfit estimate --stage ": ["2", "3"],
    "shardfit completion ": ["bash", "fish", "zsh"],
}


def on_a_terminal(command, env):
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env, start_new_session=True):
        os.close(theirs)
        shown = b""
        try:
            while chunk := os.read(ours, 4096):
                shown += chunk
        except OSError:  # How a terminal says that the other side has gone.
            pass
    os.close(ours)
    return shown.decode()


def test_every_command_has_help_with_an_example(shardfit):
    names = re.findall(r"^  (\w+)  +[A-Z]", shardfit("--help").stdout, re.MULTILINE)
    assert {"train", "sft", "plan", "estimate", "chat", "report", "doctor", "completion"} <= set(names)
    for name in names:
        text = shardfit(name, "--help").stdout
        assert f"Usage: shardfit {name}" in text
        assert re.search(rf"^  .*shardfit {name} \S", text, re.MULTILINE), name
        assert max(map(len, text.splitlines())) <= 120, name


def test_the_version_is_the_projects(shardfit):
    version = shardfit("--version").stdout.removeprefix("shardfit ").strip()
    assert f"project(shardfit VERSION {version} " in (program.ROOT / "CMakeLists.txt").read_text()


def test_bash_completes():
    script = (
        'eval "$(shardfit completion bash)"; COMP_LINE=$1 COMP_POINT=${#1}; _shardfit shardfit; echo "${COMPREPLY[@]}"'
    )
    for line, offered in {**COMPLETIONS, "shardfit train placement=e": ["exact"], "shardfit train ": []}.items():
        found = subprocess.check_output(["bash", "-c", script, "bash", line], env=ON_PATH, text=True)
        assert sorted(found.split()) == offered, line


@pytest.mark.skipif(not shutil.which("fish"), reason="fish is not installed")
def test_fish_completes(tmp_path):
    (tmp_path / "job.yaml").touch()
    script = "shardfit completion fish | source; complete -C $argv[1]"
    for line, offered in {**COMPLETIONS, "shardfit train j": ["job.yaml"]}.items():
        found = subprocess.check_output(["fish", "-N", "-c", script, line], env=ON_PATH, text=True, cwd=tmp_path)
        assert sorted(entry.split("\t")[0] for entry in found.splitlines()) == offered, line


@pytest.mark.skipif(not shutil.which("zsh"), reason="zsh is not installed")
def test_zsh_completes(tmp_path):
    (tmp_path / "job.yaml").touch()
    script = """
        zmodload zsh/zpty; zpty shell zsh -f
        zpty -w shell 'autoload compinit; compinit -D -u; eval "$(shardfit completion zsh)"; echo REA""DY'
        zpty -r shell shown '*READY*'
        zpty -w shell $'shardfit pl\\tj\\t--cutoff\\t8 --placement=e\\t >typed; exit\\C-aecho '
        zpty -r shell
    """
    subprocess.run(["zsh", "-f", "-c", script], env=ON_PATH, cwd=tmp_path, capture_output=True, timeout=120)
    assert (tmp_path / "typed").read_text() == "shardfit plan job.yaml --cutoff_len 8 --placement=exact\n"


@pytest.mark.parametrize(("no_color", "colored"), [("", True), ("1", False)])
def test_no_color_is_obeyed_on_a_terminal(no_color, colored):
    shown = on_a_terminal([program.PROGRAM, "trian"], {"TERM": "xterm", "NO_COLOR": no_color})
    assert 'Did you mean "train"?' in shown
    assert bool(re.search(r"\x1b\[[\d;]*m", shown)) == colored
