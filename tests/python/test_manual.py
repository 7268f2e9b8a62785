"""The tutorial's commands run, and every link in the manual and every page that the code names is there."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess

import pytest

import program
from program import ROOT

FOLDERS = ("bench", "cmake", "docs", "examples", "fuzz", "python", "scripts", "src", "tests")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def files(*suffixes):
    found = [*ROOT.iterdir(), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
    return [path for path in found if path.suffix in suffixes and path.is_file() and "fixtures" not in path.parts]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them of the headings."""
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


def links(page):
    """(file, anchor) of each relative link."""
    for target in re.findall(r"\]\((?!\w+:)([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        name, _, anchor = target.partition("#")
        yield (page.parent / name).resolve() if name else page, anchor


def test_every_link_resolves():
    found = [(page, *link) for page in files(".md") for link in links(page)]
    assert any(anchor for _, _, anchor in found)
    broken = [
        f"{page}: {file}#{anchor}"
        for page, file, anchor in found
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert not broken


def test_every_page_that_the_code_names_exists():
    sources = files(".cc", ".h", ".py", ".sh", ".cmake", ".yaml")
    named = {name for file in sources for name in re.findall(r"\b(?:docs|src)/[\w./-]+\.md", file.read_text())}
    assert named and not [name for name in named if not (ROOT / name).exists()]


def test_the_readme_leads_to_every_page():
    assert set((ROOT / "docs").glob("*.md")) <= {file for file, _ in links(ROOT / "README.md")}


def test_the_manual_is_under_20000_words():
    pages = [ROOT / "README.md", *(page for page in (ROOT / "docs").glob("*.md") if page.name != "settings.md")]
    assert sum(len(page.read_text().split()) for page in pages) < 20_000


def tutorial():
    """Its commands up to the export, and those that serve the result."""
    *blocks, serving = re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text())
    assert serving.startswith("llama-server")
    return "".join(blocks), serving


def follow(script, folder, timeout):
    """Runs the commands in one shell, with `folder` as the checkout, and returns their standard output."""
    shutil.copytree(ROOT / "examples/tutorial", folder / "examples/tutorial")
    shell = subprocess.Popen(
        ["bash", "-euxo", "pipefail", "-c", script],
        cwd=folder,
        env={**os.environ, "PATH": f"{program.PROGRAM.parent}:{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
    )
    try:
        output, _ = shell.communicate(timeout=timeout)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0
    return output


def test_the_tutorial_runs_on_a_tiny_model(shardfit, assets, tmp_path):
    import gguf

    import tiny_families

    model = tmp_path / "tiny"
    tiny_families.save_model({**tiny_families.CONFIGS["llama"], "intermediate_size": 96, "rope_scaling": None}, model)
    assets.tokenizer.save_pretrained(model)
    (model / "chat_template.jinja").write_text(CHATML)
    script, serving = tutorial()
    assert MODEL in script

    follow(script.replace(MODEL, str(model)), tmp_path, timeout=120)

    folder = tmp_path / "saves/tutorial"
    history = json.loads((folder / "adapter/trainer_state.json").read_text())["log_history"]
    first, *_, last = [entry["eval_loss"] for entry in history if "eval_loss" in entry]
    assert last < first
    for name in ("adapter/report.html", "adapter/training_loss.png", "merged/model.safetensors", "merged/Modelfile"):
        assert (folder / name).is_file(), name
    served = gguf.GGUFReader(folder / re.search(r"-m (\S+)", serving)[1])
    assert served.fields["tokenizer.chat_template"].contents() == CHATML


@pytest.mark.slow
def test_the_tutorial_serves_a_parrot(shardfit, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    output = follow("".join(tutorial()).replace("8080", str(port)), tmp_path, timeout=900)
    reply = json.loads(output[output.index('{"choices"') :])
    answer = reply["choices"][0]["message"]["content"]
    assert answer.startswith("Squawk!")
    assert answer in output.splitlines()  # It is what `chat` said.
