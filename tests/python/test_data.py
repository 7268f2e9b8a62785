"""Data as people save it gives the tokens of clean data, and is tokenised once."""

import contextlib
import csv
import io
import json

import pytest

import oracle
import program

PAIRS = [
    ("Add 1, 2; then stop", "3"),
    ('Quote "this"', "Two\nlines,\twith a tab"),
    ("Café 🙂 中文", "It's | fine"),
]
ROWS = [{"instruction": prompt, "input": "", "output": answer} for prompt, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def table(header=("instruction", "input", "output"), **style):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **style).writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def lines_of(change):
    return "".join(json.dumps(change(row)) + "\n" for row in ROWS)


SAVED = {
    "json-lines": LINES.encode(),
    "json-array": ARRAY.encode(),
    "byte-order-mark": ARRAY.encode("utf-8-sig"),
    "crlf-and-blank-lines": LINES.replace("\n", "\r\n \r\n").encode(),
    "utf-16": LINES.encode("utf-16"),
    "utf-16-big-endian": ("\ufeff" + ARRAY).encode("utf-16-be"),
    "utf-32": LINES.encode("utf-32"),
    "comment-fence-and-last-comma": f"```json\n// Rows\n{ARRAY[:-1]},]\n```\n".encode(),
    "json-with-a-title": f"My rows\n\n{LINES}".encode(),
    "key-case": lines_of(lambda row: {key.title(): value for key, value in row.items()}).encode(),
    "extra-fields": lines_of(lambda row: {"id": [1, {}], **row, "text": "all"}).encode(),
    "mixed-types": lines_of(
        lambda row: {**row, "input": float("nan"), "output": 3 if row["output"] == "3" else row["output"]}
    ).encode(),
    "csv": table().encode(),
    "csv-crlf": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "csv-cr": table(quoting=csv.QUOTE_ALL).replace("\n", "\r").encode(),
    "semicolons": ("sep=;\n" + table(delimiter=";") + ";;\n").encode(),
    "excel-unicode-text": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "title-and-header-case": ("Export, May,\n,,\n" + table((" Instruction", "INPUT ", "Output"))).encode(),
}


def preview(job, *flags):
    result = program.run("preview", job.file, "--rows", 100_000, "--json", *flags)
    return [(tuple(row["input_ids"]), tuple(row["labels"])) for row in map(json.loads, result.stdout.splitlines())]


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_tokens_however_it_was_saved(assets, make_job, tmp_path, name, by_name):
    (tmp_path / "rows.dat").write_bytes(SAVED[name])
    (tmp_path / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.dat"}}))
    job = make_job(dataset="rows" if by_name else str(tmp_path / "rows.dat"), dataset_dir=str(tmp_path))
    expected = [oracle.encode(assets.tokenizer, job.keys["template"], (None, [pair]), 1024) for pair in PAIRS]
    assert preview(job) == expected


def test_rows_that_straddle_blocks_of_a_utf_16_table_stay_whole(assets, make_job, tmp_path):
    header, rows = table().split("\n", 1)
    (tmp_path / "rows").write_bytes((header + "\n" + rows * 5000).replace("\n", "\r\n").encode("utf-16"))
    job = make_job(dataset=str(tmp_path / "rows"))
    expected = [oracle.encode(assets.tokenizer, job.keys["template"], (None, [pair]), 1024) for pair in PAIRS]
    assert preview(job) == expected * 5000


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("instruction,output\n中文,答案\n".encode("gbk"), "rows:2: the byte 0xD6 is not UTF-8"),
        (LINES.encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        (b"PAR1\x15\x04\x15", "rows: this file is damaged"),
        (b"ARROW1\0\0", "rows: this file is damaged"),
        (b"\x1f\x8b\x08", "rows: this file is damaged"),
        (b"Just some prose.\n", "stage: pt"),
    ],
)
def test_a_file_that_cannot_be_read_gets_its_cause(shardfit, make_job, tmp_path, content, cause):
    (tmp_path / "rows").write_bytes(content)
    result = shardfit("preview", make_job(dataset=str(tmp_path / "rows")).file, check=False)
    assert result.returncode == 2
    assert cause in program.only_error(result)


def test_a_job_that_loses_many_rows_needs_leave_even_from_the_cache(shardfit, make_job, tmp_path):
    (tmp_path / "rows").write_text(LINES + '{"instruction": "Why?", "reply": "So."}\n')
    job = make_job(dataset=str(tmp_path / "rows"))
    assert "3 rows to train on" in shardfit(*job.arguments("plan"), "--max_dropped_rows", "0.25").stderr
    for command in ("plan", "train"):
        result = shardfit(*job.arguments(command), check=False)
        assert result.returncode == 2
        assert "1 of the 4 rows cannot be read" in program.only_error(result)
    assert len(preview(job)) == 3


def test_processes_that_start_together_share_one_cache_entry(shardfit, make_job, tmp_path):
    (tmp_path / "rows").write_text(LINES * 5000 + "{}\n")
    arguments = make_job(dataset=str(tmp_path / "rows")).arguments("plan", "--json")
    env = {"SHARDFIT_CACHE": None, "XDG_CACHE_HOME": tmp_path}
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(program.started(*arguments, env=env)) for _ in range(3)]
        results = [program.finished(process) for process in processes]
    [entry] = (tmp_path / "shardfit/tokens").iterdir()
    written = entry.stat().st_ino
    results.append(shardfit(*arguments, env=env))
    assert entry.stat().st_ino == written
    for result in results:
        assert result.returncode == 0
        assert "15,000 rows to train on" in result.stderr
        assert "rows:15001" in result.stderr
