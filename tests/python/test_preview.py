"""`preview` shows the rows that the oracle builds with the `tokenizers` library."""

import json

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
