"""`shardfit report`, the PNG files, TensorBoard's event files and the model card."""

import html.parser
import json
import math
import shutil
import subprocess

import numpy as np
import pytest
import yaml
from huggingface_hub import ModelCard
from markdown import markdown
from PIL import Image
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import jobs
import program

MARKUP = '</script><img src=x onerror="document.title=1"><!-- {data} & `x` | [a](b)\n```\n---'
SECRET = "hf_notARealTokenButItLooksLikeOne"
LINE, CROSS = (47, 104, 226), (214, 48, 58)


class Page(html.parser.HTMLParser):
    """The elements of a page, its visible text, and the data in it."""

    def __init__(self, source):
        super().__init__()
        self.elements = []
        self.text = ""
        self.runs = None
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        tag, attributes = self.elements[-1] if self.elements else ("", {})
        if attributes.get("id") == "data" and data.strip():
            self.runs = jobs.parse_json(data)["runs"]
        elif tag not in ("script", "style"):
            self.text += data

    def count(self, name):
        return sum(tag == name for tag, _ in self.elements)


@pytest.fixture
def report(shardfit, tmp_path):
    def make(*runs):
        shardfit("report", *runs, "--output", tmp_path / "page.html")
        return Page((tmp_path / "page.html").read_text())

    return make


@pytest.fixture(scope="module")
def run(shardfit, assets, tmp_path_factory):
    """A finished job on two ranks, with markup wherever a user's text may go."""
    job = jobs.Job(
        assets,
        tmp_path_factory.mktemp("job"),
        ranks=2,
        stage=3,
        max_steps=6,
        val_size=2,
        eval_strategy="steps",
        eval_steps=3,
        plot_loss=True,
        report_to="tensorboard",
        run_name=MARKUP,
        default_system=MARKUP,
        hf_hub_token=SECRET,
    )
    job.train(env={"HF_TOKEN": SECRET})
    return job


def write_state(folder, history):
    """As the Trainer writes it, with bare NaN."""
    folder.mkdir(exist_ok=True)
    file = folder / "trainer_state.json"
    file.write_text(json.dumps({"global_step": history[-1]["step"], "log_history": history, "max_steps": 9}, indent=2))
    return file


def values(run, key):
    return [point[2] for point in run["curves"][key]]


def pixels(file, colour):
    with Image.open(file) as image:
        return np.argwhere((np.asarray(image.convert("RGB")) == colour).all(axis=2))


def scalars(folder, tag):
    """[(step, value)], on which both of TensorBoard's Python readers must agree."""
    found = [
        (event.step, event.value) for event in event_accumulator.EventAccumulator(str(folder)).Reload().Scalars(tag)
    ]
    tensors = plugin_event_accumulator.EventAccumulator(str(folder), size_guidance={"tensors": 0}).Reload().Tensors(tag)
    assert [event.step for event in tensors] == [step for step, _ in found]
    return found


def test_the_page_has_the_runs_own_figures(run, shardfit):
    assert shardfit("report", run.output).stdout == f"{run.output}/report.html\n"
    page = Page((run.output / "report.html").read_text())
    (shown,) = page.runs
    assert shown["status"] == "finished"
    for key in ("loss", "eval_loss", "grad_norm", "learning_rate"):
        assert values(shown, key) == pytest.approx(run.logged(key), rel=1e-5)
    results = run.read("train_results.json")
    assert shown["results"]["measured"] == results["measured_peak_bytes"]
    planned = [sum(sum(tier.values()) for tier in rank["tiers"].values()) for rank in shown["plan"]["ranks"]]
    assert planned == results["planned_peak_bytes"]
    assert shown["results"]["phases"][0]["seconds"] == results["phase_seconds"]["forward"]
    assert not any("src" in attributes or "href" in attributes for _, attributes in page.elements)


def test_the_lengths_are_those_of_the_references_rows(make_job, report):
    job = make_job(max_steps=1)
    job.train()
    lengths = report(job.output).runs[0]["lengths"]
    expected = np.array([len(ids) for ids, _ in job.rows()])
    assert lengths["train"]["bins"] == np.bincount((expected - 1) // int(lengths["bin_tokens"])).tolist()
    assert lengths["train"]["tokens"] == expected.sum()
    percentiles = np.percentile(expected, [0, 50, 95, 100], method="inverted_cdf").tolist()
    assert [lengths["train"][name] for name in ("shortest", "median", "p95", "longest")] == percentiles
    assert not list(job.output.glob("*.png")) and not (job.output / "runs").exists()


def test_markup_stays_text_in_the_file(run, report):
    page = report(run.output)
    assert page.runs[0]["name"] == page.runs[0]["settings"]["default_system"] == MARKUP
    assert (page.count("script"), page.count("img")) == (2, 0)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_a_browser_draws_every_panel_and_keeps_markup_as_text(run, report, tmp_path):
    peer = write_state(tmp_path / "<img src=x>", [{"step": 1, "loss": 2.0}, {"step": 2, "loss": math.nan}])
    report(run.output, peer)
    browser = ["chromium", "--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    shown = subprocess.run(
        [*browser, f"--user-data-dir={tmp_path}/profile", (tmp_path / "page.html").as_uri()],
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
    )
    page = Page(shown.stdout)
    panels = {"curve-loss", "curve-eval_loss", "curve-learning_rate", "curve-grad_norm", "memory", "time", "data"}
    assert panels <= {attributes.get("id") for _, attributes in page.elements}
    assert page.count("svg") == 5
    assert MARKUP in page.text and "<img src=x>" in page.text and page.count("img") == 0
    assert "NaN" not in page.text + str(page.elements) and "undefined" not in page.text


def test_a_run_in_progress_shows_nothing_of_an_earlier_one(run, report, tmp_path):
    live = shutil.copytree(run.output, tmp_path / "live")
    lines = (live / "trainer_log.jsonl").read_text().splitlines(keepends=True)
    (live / "trainer_log.jsonl").write_text("".join(lines[:2]) + lines[2][:40])
    (shown,) = report(live).runs
    assert (shown["status"], shown["step"], shown["total_steps"]) == ("unfinished", 2, 6)
    assert "results" not in shown and shown["latest"]["peak_bytes"] > 0
    (live / "trainer_log.jsonl").unlink()
    assert report(live).runs[0]["curves"] == {}


def test_a_peers_loss_that_was_not_finite_is_never_a_number(run, report, tmp_path):
    losses_and_norms = [(2.5, 1.0), (0.0, math.nan), (math.inf, 1.0), (0.0, 0.5), (-math.inf, math.inf)]
    history = [{"step": k + 1, "loss": loss, "grad_norm": norm} for k, (loss, norm) in enumerate(losses_and_norms)]
    history[0]["note"] = 'NaN "Infinity\\'
    _, peer = report(run.output, write_state(tmp_path / "peer", history)).runs
    assert values(peer, "loss") == [2.5, None, None, 0, None]
    assert "in 1 record" in peer["warnings"][0]


def test_the_peers_live_logs_are_read(report, tmp_path):
    swift = tmp_path / "swift" / "v10-20260101-000000"
    for folder in (swift, tmp_path / "swift" / "v9-20260101-000000", tmp_path / "lf"):
        folder.mkdir(parents=True)
    lines = [{"train_dataset": "3 rows"}, {"loss": 2, "learning_rate": 0.1, "global_step/max_steps": "5/20"}]
    (swift / "logging.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    resumed = [{"current_steps": k, "total_steps": 20, "loss": loss, "lr": 0.1} for k, loss in enumerate([9, 8, 7], 1)]
    resumed.append({**resumed[1], "loss": 6})
    (tmp_path / "lf" / "trainer_log.jsonl").write_text("".join(json.dumps(line) + "\n" for line in resumed))
    first, second = report(tmp_path / "swift", tmp_path / "lf").runs
    assert (first["step"], first["total_steps"], values(first, "loss")) == (5, 20, [2])
    assert (values(second, "loss"), values(second, "learning_rate")) == ([9, 6], [0.1, 0.1])


def test_a_long_run_gives_a_small_page_that_keeps_each_spike_and_gap(report, tmp_path):
    history = [{"step": k, "loss": 1 + 1 / k, "grad_norm": 1 / k, "learning_rate": 1e-4 / k} for k in range(1, 100_001)]
    history[54_320]["loss"] = 77
    history[70_000]["loss"] = math.nan
    points = report(write_state(tmp_path / "long", history)).runs[0]["curves"]["loss"]
    assert (tmp_path / "page.html").stat().st_size < 300_000
    assert max(point[4] for point in points) == 77
    ((last, *_, first, _, gaps),) = [point for point in points if point[7]]
    assert first <= 70_001 <= last and gaps == 1


@pytest.mark.parametrize(
    ("name", "text", "complaint"),
    [
        ("trainer_state.json", '{"log_history": [\n{"step": 1}', "not valid JSON at line 2"),
        ("trainer_state.json", '{"log_history": [{"step": 1}, 3]}', "record 2 of log_history is not an object"),
        ("trainer_state.json", '{"log_history": [{"loss": 1}]}', "record 1: there is no step number"),
        ("trainer_state.json", '{"log_history": [{"step": 1, "loss": "1,5"}]}', "loss is not a number"),
        ("config.json", '{"layers": [1]}', "no log_history"),
        ("rows.json", "[" * 100_000, "not a JSON object"),
        ("deep.json", '{"a":' * 100_000, "nested"),
        ("trainer_log.jsonl", '{"current_steps": 1}\n{"curr\n{"current_steps": 3}\n', "line 2"),
        ("rows.jsonl", '{"text": "a"}\n', "no line up to here tells of a step"),
    ],
    ids=range(9),
)
def test_a_wrong_file_is_named(shardfit, tmp_path, name, text, complaint):
    (tmp_path / name).write_text(text)
    result = shardfit("report", tmp_path / name, check=False)
    assert result.returncode == 2
    assert name in program.only_error(result) and complaint in result.stderr
    assert not (tmp_path / "report.html").exists()


def test_wrong_arguments_are_explained(shardfit, tmp_path):
    for arguments, complaint in [
        ([], "give a run's folder"),
        ([tmp_path], "there is no run here"),
        ([tmp_path / "absent"], "absent: cannot be read"),
        ([tmp_path, "--output", "job.yaml"], "ends in .html"),
    ]:
        result = shardfit("report", *arguments, check=False)
        assert result.returncode == 2 and complaint in program.only_error(result)


def test_the_plots_have_llama_factorys_names_and_the_curves_shape(run):
    assert sorted(file.name for file in run.output.glob("*.png")) == ["training_eval_loss.png", "training_loss.png"]
    drawn = pixels(run.output / "training_eval_loss.png", LINE)
    (left_y, left_x), (right_y, right_x) = drawn[drawn[:, 1].argmin()], drawn[drawn[:, 1].argmax()]
    first, second = run.logged("eval_loss")
    assert (right_y > left_y) == (second < first) and right_x - left_x > 400
    assert len(pixels(run.output / "training_loss.png", CROSS)) == 0


def test_tensorboard_reads_the_trainers_tags(run):
    for key in ("loss", "grad_norm", "learning_rate"):
        assert scalars(run.output / "runs", f"train/{key}") == list(enumerate(np.float32(run.logged(key)), 1))
    assert scalars(run.output / "runs", "eval/loss") == list(
        zip([3, 6], np.float32(run.logged("eval_loss")), strict=True)
    )


@pytest.mark.parametrize("elsewhere", [False, True])
def test_after_a_resume_tensorboard_has_each_step_once(make_job, elsewhere):
    job = make_job(report_to="tensorboard", save_strategy="steps", save_steps=2)
    job.train()
    for later in ("checkpoint-4", "checkpoint-5"):
        shutil.rmtree(job.output / later)
    job.set(resume_from_checkpoint=str(job.output / "checkpoint-2"))
    if elsewhere:
        job.output = job.folder / "second"
        job.set(output_dir=str(job.output))
    job.train()
    assert len(list((job.output / "runs").iterdir())) == (1 if elsewhere else 2)
    assert scalars(job.output / "runs", "train/loss") == list(enumerate(np.float32(job.logged("loss")), 1))
    assert [line["current_steps"] for line in job.log_lines() if "loss" in line] == [1, 2, 3, 4, 5]


def test_a_diverged_run_is_marked_in_the_plot_the_events_and_the_page(make_job, report):
    job = make_job(learning_rate=1e30, max_steps=9, logging_steps=4, plot_loss=True, report_to="tensorboard")
    assert job.train(check=False).returncode == 1
    skipped = [line["current_steps"] for line in job.log_lines() if "skipped" in line]
    assert [step for step, loss in scalars(job.output / "runs", "train/loss") if math.isnan(loss)] == skipped != []
    columns = np.unique(pixels(job.output / "training_loss.png", CROSS)[:, 1])
    assert (np.diff(columns) > 5).sum() >= len(skipped) - 1
    (shown,) = report(job.output).runs
    assert shown["status"] == "failed" and shown["latest"]["loss"] is None
    assert [step for step, _, loss in shown["curves"]["loss"] if loss is None] == skipped
    assert not (job.output / "README.md").exists()


def test_sft_leaves_ms_swifts_images_and_a_card_with_the_adapter(shardfit, assets, report, tmp_path):
    cache = tmp_path / "models--some-org--tiny_1.5" / "snapshots" / "0123"
    shutil.copytree(assets.model("llama"), cache)
    rows = tmp_path / "<b>rows.jsonl"
    rows.write_text('{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}\n')
    flags = ["--model", cache, "--dataset", rows, "--output_dir", tmp_path / "out", "--hub_token", SECRET]
    shardfit("sft", *flags, "--template", "chatml", "--max_steps", 2, "--device", "cpu", "--torch_dtype", "float32")
    (folder,) = (tmp_path / "out").iterdir()
    assert {"train_loss.png", "train_grad_norm.png", "train_learning_rate.png"} <= {
        file.name for file in (folder / "images").iterdir()
    }
    assert scalars(folder / "runs", "train/loss")[0][0] == 1
    card = ModelCard.load(folder / "checkpoint-2" / "README.md")
    assert (card.data.base_model, card.data.library_name) == ("some-org/tiny_1.5", "peft")
    assert report(tmp_path / "out").runs[0]["name"] == f"out/{folder.name}"
    assert not any(SECRET.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())


def test_the_card_has_the_resolved_settings_and_nothing_private(run, shardfit):
    card = ModelCard.load(run.output / "README.md")
    assert card.data.library_name == "transformers" and card.data.base_model is None  # The base is a local folder.
    settings = yaml.safe_load(card.text.split("\n```yaml\n")[1].split("\n```\n")[0])
    for key in ("learning_rate", "adam_epsilon", "lr_scheduler_type", "max_steps", "default_system", "template"):
        assert settings[key] == run.keys[key]
    assert (settings["dataset"], settings["seed"], settings["total_train_batch_size"]) == (["short"], 42, 6)
    assert f"{run.read('eval_results.json')['eval_loss']:.4f}" in card.text
    assert str(run.folder.parent) not in card.content
    shardfit("report", run.output)
    assert not any(SECRET.encode() in file.read_bytes() for file in run.output.rglob("*") if file.is_file())
    rendered = Page(markdown(card.text, extensions=["fenced_code", "tables"]))
    assert [rendered.count(tag) for tag in ("img", "script", "a", "hr", "pre")] == [0, 0, 0, 0, 2]
    assert MARKUP.replace("\n", " ") in rendered.text


def test_a_readme_that_the_user_wrote_or_edited_stays(make_job):
    job = make_job(max_steps=1, overwrite_output_dir=True)
    readme = job.output / "README.md"
    job.train()
    job.train("seed=7")
    assert "seed: 7" in readme.read_text()
    edited = readme.read_text().replace("## Data", "## My data")
    readme.write_text(edited)
    assert "MODEL_CARD.md" in job.train("seed=8").stderr
    assert readme.read_text() == edited
    assert "seed: 8" in (job.output / "MODEL_CARD.md").read_text()
