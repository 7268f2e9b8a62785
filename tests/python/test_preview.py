"""`preview` shows the rows that the oracle builds with the `tokenizers` library."""

import json
import statistics

import pytest


@pytest.mark.parametrize("cutoff_len", [1024, 72])
@pytest.mark.parametrize("template", ["chatml", "qwen", "smollm2", "llama3"])
def test_preview_gives_the_ids_and_labels_of_each_row(shardfit, make_job, template, cutoff_len):
    job = make_job(template=template, dataset="chats,short", cutoff_len=cutoff_len)
    lines = shardfit("preview", job.file, "--rows", 15, "--json").stdout.splitlines()
    shown = [(tuple(row["input_ids"]), tuple(row["labels"])) for row in map(json.loads, lines)]
    assert shown == list(job.rows()[:15])


def test_preview_shows_the_text_of_as_many_rows_as_asked(shardfit, assets, make_job):
    shown = shardfit("preview", make_job().file, "--rows", 2).stdout
    turns = [turns[0] for _, turns in assets.conversations["short"]]
    assert all(text in shown for turn in turns[:2] for text in turn)
    assert turns[2][1] not in shown


def test_the_counts_and_warnings_are_of_all_rows_and_not_of_those_shown(shardfit, make_job):
    job = make_job(dataset="short,chats", cutoff_len=72)
    rows, whole = job.rows(), make_job(dataset="short,chats", cutoff_len=4096).rows()
    lengths = [len(ids) for ids, _ in rows]
    learned = sum(label != -100 for _, labels in rows for label in labels[1:])
    cut = sum(len(ids) > 72 for ids, _ in whole)
    result = shardfit("preview", job.file, "--rows", 1)
    assert cut > 1 and f"Read: {len(rows)} rows, {cut} cut, 0 left out" in result.stdout
    assert f"Training: {len(rows)} rows, {sum(lengths):,} tokens, {learned:,} learned" in result.stdout
    assert f"shortest {min(lengths)}, median {statistics.median_low(lengths)}," in result.stdout
    assert f"Read: {len(rows)} rows" in shardfit("preview", job.file, "--rows", 1, "--json").stderr


def test_a_fault_far_below_the_rows_shown_is_reported(shardfit, make_job, tmp_path):
    good = json.dumps({"instruction": "Hi", "output": "Hello"}) + "\n"
    (tmp_path / "rows.jsonl").write_text(good * 50 + '{"instruction": "Hi"}\n' * 20)
    result = shardfit("preview", make_job(dataset=str(tmp_path / "rows.jsonl")).file, "--rows", 1)
    assert "Read: 70 rows, 0 cut, 20 left out" in result.stdout
    assert "`train` would refuse this job. 20 of the 70 rows cannot be read" in result.stderr
