"""The same rows give the same tokens from every kind of file, folder and hub."""

import bz2
import contextlib
import datetime
import gzip
import io
import json
import lzma
import random
import re
import shutil
import zipfile

import datasets
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

import oracle
import program
from mock_data_hub import DATA_ID, MockDataHub
from small_job import FIXTURE
from test_data import LINES, ROWS, table

OTHERS = [{"instruction": f"Count to {n}", "input": "", "output": " ".join(map(str, range(n)))} for n in range(1, 41)]
CARD = b"""---
configs:
- config_name: small
  data_files:
  - {split: train, path: small/train-*}
  - {split: test, path: small/test-*}
- config_name: large
  data_files: large/*
---
"""


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def written(write, rows, **options):
    file = io.BytesIO()
    write(pa.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def zipped(content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("rows.jsonl", content)
        archive.writestr("__MACOSX/._rows.jsonl", b"\0")
    return file.getvalue()


def as_type(kind):
    """Parquet of ROWS, with columns of that type."""
    return written(
        lambda rows, file: parquet.write_table(rows.cast(pa.schema(dict.fromkeys(ROWS[0], kind))), file), ROWS
    )


def stream(rows, file):
    with pa.ipc.new_stream(file, rows.schema) as writer:
        writer.write_table(rows)


def with_odd_columns(rows, file):
    never = pa.array([2**62] * len(rows), pa.timestamp("us"))
    tags = pa.array([[(b"key", b"\xff")]] * len(rows), pa.map_(pa.binary(), pa.binary()))
    parquet.write_table(rows.append_column("until", never).append_column("tags", tags), file)


CELLS = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
FILES = {
    "rows.parquet": written(parquet.write_table, ROWS, row_group_size=2),
    "rows.arrow": written(feather.write_feather, ROWS),
    "rows.jsonl.gz": gzip.compress(LINES[:30].encode()) + gzip.compress(LINES[30:].encode()),
    "utf-16.csv.gz": gzip.compress(table().encode("utf-16")),
    "rows.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "parallel.jsonl.zst": b"P*M\x18\1\0\0\0x" + pa.compress(LINES.encode(), "zstd", asbytes=True),
    "joined.arrow": written(stream, ROWS[:1]) + written(stream, ROWS[1:]),
    "categories.parquet": as_type(pa.dictionary(pa.int32(), pa.string())),
    "bytes.parquet": as_type(pa.binary_view()),
    "odd.parquet": written(with_odd_columns, ROWS),
    "rows.jsonl.bz2": bz2.compress(LINES.encode()),
    "rows.jsonl.xz": lzma.compress(LINES.encode()),
    "rows.zip": zipped(LINES),
    "rows.xlsx": workbook(Notes=[["Collected in May"]], Rows=CELLS),
    "untidy.xlsx": workbook(Rows=[["Export"], [], *([None, *row] for row in [*CELLS[:2], [], CELLS[0], *CELLS[2:]])]),
}


class Reader:
    """Commands on the fixture's model, in a folder of their own."""

    def __init__(self, assets, folder):
        self.assets, self.folder = assets, folder
        self.environment = {"HF_HUB_OFFLINE": 1}

    def put(self, name, content):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return name

    def run(self, command, dataset, *flags, swift=False, status=0, rows=10_000, **variables):
        model = ("sft", "--model") if swift else ("--model_name_or_path",)
        words = (*model, self.assets.model("llama"), "--template", "chatml", "--dataset", dataset, *flags)
        words += ("--json", "--device", "cpu", *(("--rows", rows) if command == "preview" else ()))
        result = program.run(command, *words, cwd=self.folder, env=self.environment | variables, check=False)
        assert result.returncode == status, result.stderr
        return result

    def tokens(self, dataset, *flags, **options):
        return [json.loads(line) for line in self.run("preview", dataset, *flags, **options).stdout.splitlines()]

    def expected(self, rows, **options):
        return self.tokens(self.put("expected.jsonl", lines(rows)), **options)

    def refusal(self, dataset, *flags, command="preview", status=2, **options):
        return program.only_error(self.run(command, dataset, *flags, status=status, **options))

    def count(self, dataset, *flags, **options):
        printed = self.run("plan", dataset, *flags, **options).stderr
        return int(re.search(r"Data: ([\d,]+) row", printed)[1].replace(",", ""))


@pytest.fixture
def reader(shardfit, assets, tmp_path):
    return Reader(assets, tmp_path)


@pytest.fixture
def hub(reader):
    files = {
        "README.md": CARD,
        "small/train-0.parquet": written(parquet.write_table, ROWS[:2]),
        "small/train-1.parquet": written(parquet.write_table, ROWS[2:]),
        "small/test-0.parquet": written(parquet.write_table, OTHERS[:5]),
        "large/0.parquet": written(parquet.write_table, OTHERS[:20]),
        "large/1.parquet": written(parquet.write_table, OTHERS[20:]),
    }
    with contextlib.closing(MockDataHub(files, reader.folder / "home")) as server:
        reader.environment = server.environment
        yield server


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_tokens_of_json_lines(reader, name):
    pairs = [(None, [(row["instruction"], row["output"])]) for row in ROWS]
    expected = [oracle.encode(reader.assets.tokenizer, "chatml", pair, 1024) for pair in pairs]
    found = reader.tokens(reader.put(name, FILES[name]))
    assert [(tuple(row["input_ids"]), tuple(row["labels"])) for row in found] == expected


@pytest.mark.parametrize("name", ["rows.parquet", "rows.jsonl.gz", "rows.jsonl.zst", "rows.xlsx"])
def test_a_file_that_is_cut_short_is_refused(reader, name):
    assert f"{name}: this file is damaged or cut short" in reader.refusal(reader.put(name, FILES[name][:-9]))


def test_a_table_that_would_lose_or_garble_rows_is_refused(reader):
    twice = written(lambda rows, file: parquet.write_table(rows.append_column("output", rows["input"]), file), ROWS)
    legacy = written(parquet.write_table, [{"query": "q", "response": "你好".encode("gbk")}])
    causes = {
        "killed.arrow": (written(stream, ROWS)[:-8], "its end mark is missing"),
        "twice.parquet": (twice, 'two columns are named "output"'),
        "legacy.parquet": (legacy, '"response" is not text'),
        "table.zip": (zipped(FILES["rows.parquet"]), "Unpack it"),
        "long.jsonl.zst": (b"\x28\xb5\x2f\xfd\0\xa8\x09\0\0{", "--long=31"),
    }
    for name, (content, cause) in causes.items():
        message = reader.refusal(reader.put(name, content))
        assert name in message and cause in message


def test_a_folder_of_shards_neither_loses_nor_repeats_one(reader):
    for number, rows in enumerate([ROWS[:1], [], ROWS[1:]]):
        reader.put(f"rows/part-{number}-of-4.parquet", written(parquet.write_table, rows))
    reader.put("rows/_committed_1", {"added": []})
    assert reader.tokens("rows") == reader.expected(ROWS)
    assert "only 3 of the 4 shards part-*" in reader.run("preview", "rows").stderr
    reader.put("rows/part-3-of-4.parquet", b"")
    assert "part-3-of-4.parquet: this file is damaged" in reader.refusal("rows")
    reader.put("rows/part-0-of-4.jsonl", lines(ROWS[:1]))
    assert "read twice" in reader.refusal("rows")


def test_messages_are_read_however_a_table_stores_them(reader):
    messages = [{"role": "user", "content": "Où?"}, {"role": "assistant", "content": "Ici."}]
    expected = reader.expected([{"messages": messages}])
    for stored in (
        list(map(json.dumps, messages)),
        {key: [message[key] for message in messages] for key in messages[0]},
        [{key: text.encode() for key, text in message.items()} for message in messages],
    ):
        assert (
            reader.tokens(reader.put("rows.parquet", written(parquet.write_table, [{"messages": stored}]))) == expected
        )
    cut = workbook(Rows=[["messages"], [json.dumps(messages)[:-9]]])
    assert "cut short or is not JSON" in reader.refusal(reader.put("rows.xlsx", cut))


def test_messages_with_calls_survive_the_datasets_library(reader):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    other = {"type": "function", "function": {"name": "say", "arguments": {"text": "hi"}}}
    question = {"role": "user", "content": "Go"}
    rows = [
        {"messages": [question, {"role": "assistant", "content": "", "tool_calls": [one]}]} for one in (call, other)
    ]
    rows += [
        {"messages": [question, {"role": "assistant", "content": "Done"}]},
        ROWS[0],
        {"query": "q", "response": "a"},
    ]
    rows = [dict.fromkeys(key for each in rows for key in each) | row for row in rows]
    datasets.Dataset.from_list(rows).to_parquet(reader.folder / "structs.parquet")
    features = datasets.Dataset.from_list(rows).features | {"messages": datasets.List(datasets.Json())}
    datasets.Dataset.from_list(rows, datasets.Features(features)).to_parquet(reader.folder / "json.parquet")
    expected = reader.expected([{key: value for key, value in row.items() if value is not None} for row in rows])
    assert len(expected) == 5
    assert reader.tokens("structs.parquet") == reader.tokens("json.parquet") == expected


def test_a_cell_is_read_as_it_was_typed_and_is_known_by_its_row(reader):
    typed = {"7": (7.0, "General"), "007": (7, "000"), "1.50": (1.5, "0.00"), "12.5%": (0.125, "0%")}
    typed |= {"2024-03-01": (datetime.datetime(2024, 3, 1), "yyyy-mm-dd"), "a\nb": ("a_x000D_\nb", "General")}
    typed |= {"$1,234.50": (1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)'), "-3.00 €": (-3, "0.00\\ [$€-407]")}
    typed |= {"0.00001": (1e-5, "General"), "1 1/2": (1.5, "# ?/?"), "12 kg": (12, '0" kg"'), "0.125": (0.125, "0.0")}
    typed |= {"9:30": (datetime.time(9, 30), "h:mm"), "1:05 PM": (datetime.time(13, 5), "h:mm AM/PM")}
    typed |= {"30:00:07": (datetime.timedelta(hours=30, seconds=7), "[h]:mm:ss")}
    book = openpyxl.Workbook()
    book.active.append(["Query", "Response"])
    for number, (value, form) in enumerate(typed.values(), start=2):
        book.active.append(["q", value])
        book.active.cell(number, 2).number_format = form
    book.active.append(["no answer"])
    book.save(reader.folder / "rows.xlsx")
    assert reader.tokens("rows.xlsx") == reader.expected([{"query": "q", "response": text} for text in typed])
    assert f"(rows.xlsx:{len(typed) + 2})" in reader.run("preview", "rows.xlsx").stderr
    book.active.append(["q", "=1+1"])
    book.save(reader.folder / "rows.xlsx")
    assert f"B{len(typed) + 3} is a formula without a result" in reader.refusal("rows.xlsx")
    book.active.delete_rows(len(typed) + 3)
    book.active["B2"], book.active["B2"].number_format = datetime.datetime(2024, 1, 2), "d-mmm"
    book.save(reader.folder / "rows.xlsx")
    assert "B2 holds the date 2024-01-02 but shows only a part" in reader.refusal("rows.xlsx")


def test_a_header_of_two_rows_is_no_sample_and_a_wide_one_loses_no_text(reader):
    book = openpyxl.Workbook()
    for row in (["query", "response", "source"], [None, None, "who", "when"], ["a", "b", "me", "now"]):
        book.active.append(row)
    for cells in ("A1:A2", "B1:B2", "C1:D1"):
        book.active.merge_cells(cells)
    book.save(reader.folder / "rows.xlsx")
    assert reader.tokens("rows.xlsx") == reader.expected([{"query": "a", "response": "b"}])
    book.active["C1"] = "system"
    book.save(reader.folder / "rows.xlsx")
    assert '"system" is merged over several columns' in reader.refusal("rows.xlsx")


def test_of_several_sheets_one_must_be_named(reader):
    name = reader.put("rows.xlsx", workbook(Old=[CELLS[0], CELLS[1]], New=CELLS))
    assert "Name one of Old, New" in reader.refusal(name)
    assert reader.tokens(f"{name}:New") == reader.expected(ROWS)


def test_a_merged_cell_belongs_to_each_of_its_rows_and_an_error_is_no_answer(reader):
    book = openpyxl.Workbook()
    for row in (["query", "score", "response"], ["a", "#DIV/0!", "yes"], ["b"], [], ["c", 1, "no"]):
        book.active.append(row)
    book.active.merge_cells("C2:C4")
    book.save(reader.folder / "rows.xlsx")
    rows = [{"query": query, "response": response} for query, response in (("a", "yes"), ("b", "yes"), ("c", "no"))]
    assert reader.tokens("rows.xlsx") == reader.expected(rows)
    book.active["C5"] = "#NAME?"
    book.save(reader.folder / "rows.xlsx")
    assert "C5 holds the error #NAME?" in reader.refusal("rows.xlsx")


def test_a_folder_with_subfolders_is_read_only_where_its_rows_are_plain(reader):
    reader.put("rows/all.jsonl", lines(ROWS))
    for number in range(3):
        reader.put(f"rows/pictures/{number}.png", b"")
    assert reader.tokens("rows") == reader.expected(ROWS)
    assert "Repo card" not in reader.run("preview", "rows").stderr
    reader.put("rows/more.jsonl", lines(ROWS))
    reader.put("rows/other.csv", table().encode())
    assert "two formats: all.jsonl and other.csv" in reader.refusal("rows")
    reader.put("rows/old/backup.jsonl", lines(OTHERS))
    assert "such as old/backup.jsonl" in reader.refusal("rows")


def test_saved_folders_give_their_shards_and_splits_in_order(reader):
    splits = {"train": datasets.Dataset.from_list(OTHERS), "test": datasets.Dataset.from_list(ROWS)}
    datasets.DatasetDict(splits).save_to_disk(reader.folder / "saved", num_shards={"train": 3, "test": 1})
    assert reader.tokens("saved") == reader.tokens("saved/train") == reader.expected(OTHERS)
    assert reader.tokens("saved@test+train") == reader.expected(ROWS + OTHERS)
    assert reader.tokens("saved@train[12:30]") == reader.expected(OTHERS[12:30])
    assert '["train", "test"]' in reader.refusal("saved@dev")
    assert "numbers of its rows" in reader.refusal("saved@train[:10%]")
    assert reader.count("saved/test", "--cached_dataset", "saved/train#9", swift=True) == 12


def test_a_folders_test_file_is_not_trained_on(reader):
    reader.put("rows/train.jsonl", lines(ROWS))
    reader.put("rows/test.jsonl", lines(OTHERS))
    assert reader.tokens("rows") == reader.expected(ROWS)


@pytest.mark.parametrize("prefix", ["", "ms::"])
def test_a_hub_gives_the_same_tokens_and_later_needs_no_network(reader, hub, prefix):
    name = f"{prefix}{DATA_ID}:small"
    assert reader.count(name) == 3
    assert hub.downloaded() == {"README.md", "small/train-0.parquet", "small/train-1.parquet"}
    assert all(request.path.startswith("/api/v1") == bool(prefix) for request in hub.requests)
    expected = reader.expected(ROWS)
    assert reader.tokens(name) == expected
    hub.requests.clear()
    assert reader.tokens(name, HF_HUB_OFFLINE=1) == expected
    assert not hub.requests

    hub.commit, hub.files["small/train-1.parquet"] = "b2" * 20, written(parquet.write_table, OTHERS[:4])
    assert reader.count(name) == 6


def test_registries_name_a_hubs_subset_split_and_columns(reader, hub):
    entry = {"hf_hub_url": DATA_ID, "ms_hub_url": "other/id", "subset": "small", "split": "test"}
    reader.put("data/dataset_info.json", {"held": entry})
    assert reader.tokens("held") == reader.expected(OTHERS[:5])
    swapped = {"instruction": "response", "output": "query"}
    reader.put(
        "info.json", [{"dataset_name": "mine", "hf_dataset_id": DATA_ID, "subsets": ["large"], "columns": swapped}]
    )
    flags = ("--custom_dataset_info", "info.json")
    expected = [{"query": row["output"], "response": row["instruction"]} for row in OTHERS]
    assert reader.tokens("mine", *flags, swift=True) == reader.expected(expected, swift=True)
    assert reader.count("mine#7", *flags, swift=True) == 7


def test_what_a_hub_cannot_give_is_named(reader, hub):
    assert "choose a subset" in reader.refusal(DATA_ID)
    assert "write ms::some-owner/typo" in reader.refusal("some-owner/typo")
    assert "HF_HUB_OFFLINE" in reader.refusal(f"{DATA_ID}:small", HF_HUB_OFFLINE=1)
    hub.token = "hf_made_up_for_this_test"
    assert "gated" in reader.refusal(f"{DATA_ID}:small", command="plan")
    assert hub.token not in reader.run("plan", f"{DATA_ID}:small", "--hf_hub_token", hub.token).stderr
    hub.requests.clear()
    assert "no such file" in reader.refusal("gone/rows.jsonl")
    assert not hub.requests


def test_a_clone_is_read_as_its_hub_would_be(reader, hub):
    for name, content in hub.files.items():
        reader.put(f"clone/{name}", content)
    assert reader.tokens("clone:small/large") == reader.expected(ROWS + OTHERS)
    reader.put("private.parquet", FILES["rows.parquet"])
    reader.put("clone/README.md", CARD.replace(b"large/*", str(reader.folder / "private.parquet").encode()))
    assert "clone" in reader.refusal("clone:large")


STREAM = ("--streaming", "--max_steps", 5, "--per_device_train_batch_size", 2)


def test_streaming_fetches_only_the_start_of_a_hubs_file(reader, hub):
    hub.files = {"train-0.jsonl": lines(OTHERS) * 10_000, "train-1.jsonl": b"never read"}
    assert reader.count(DATA_ID, *STREAM) == 10
    assert hub.downloaded() == {"train-0.jsonl"}
    assert hub.bytes_sent < len(hub.files["train-0.jsonl"]) / 4


@pytest.mark.parametrize("flags", [["--streaming"], ["--streaming", "--max_steps", 10**6]])
def test_a_streamed_preview_fetches_only_what_it_shows(reader, hub, flags):
    hub.files = {"train-0.jsonl": lines(OTHERS) * 10_000, "train-1.jsonl": b"never read"}
    assert len(reader.tokens(DATA_ID, *flags, rows=5)) == 5
    assert hub.downloaded() == {"train-0.jsonl"}
    assert hub.bytes_sent < len(hub.files["train-0.jsonl"]) / 4


def test_streaming_reads_the_rows_that_the_steps_need(reader):
    name = reader.put("rows.jsonl", lines(OTHERS) + b"{ not JSON\n")
    assert reader.count(name, *STREAM) == 10
    assert reader.count(name, *STREAM, "--nproc", 2, "--val_size", 3) == 20
    assert "before it gets to" in reader.run("plan", f"{name},{reader.put('b.jsonl', lines(ROWS))}", *STREAM).stderr
    assert reader.count(f"{name},b.jsonl", *STREAM, "--mix_strategy", "interleave_over") == 12
    assert "rows.jsonl:41" in reader.refusal(name, "--streaming", command="plan")


def test_a_streamed_run_resumes_on_other_ranks(shardfit, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "job")
    (folder / "many.jsonl").write_bytes(lines(OTHERS))
    words = (
        "train",
        "job.yaml",
        "--device",
        "cpu",
        "dataset=many.jsonl",
        "streaming=true",
        "max_steps=4",
        "save_steps=2",
    )

    def losses(output, *keys):
        shardfit(*words, f"output_dir={output}", *keys, cwd=folder)
        history = json.loads((folder / output / "trainer_state.json").read_text())["log_history"]
        return [entry["loss"] for entry in history if "loss" in entry]

    whole = losses("whole")
    assert losses("resumed", "resume_from_checkpoint=whole/checkpoint-2", "nproc=2") == pytest.approx(whole, rel=1e-5)


def test_rows_of_tokens_are_taken_as_they_are(reader):
    draw = random.Random(1)
    ids = [[draw.randrange(5, 900) for _ in range(draw.randrange(4, 9))] for _ in range(3)]
    labels = [[-100, -100, *row[2:]] for row in ids]
    expected = [{"input_ids": row, "labels": own} for row, own in zip(ids, labels, strict=True)]
    flat = {"input_ids": sum(ids, []), "labels": sum(labels, [])}
    forms = [
        expected,
        [{"input_ids": row, "completion_mask": [int(at > 1) for at in range(len(row))]} for row in ids],
        [{key: [0, *row[key]] for key in row} | {"attention_mask": [0] + [1] * len(row["labels"])} for row in expected],
        [flat | {"seq_lengths": list(map(len, ids))}],
        [flat | {"position_ids": [at for row in ids for at in range(len(row))]}],
        [flat | {"attention_mask": [number for number, row in enumerate(ids, start=1) for _ in row]}],
    ]
    for rows in forms:
        assert reader.expected(rows) == expected
    reader.put("data/dataset_info.json", {"listed": {"file_name": "../expected.jsonl"}})
    assert reader.tokens("listed") == expected

    def refusal(**row):
        return reader.refusal(reader.put("bad.jsonl", lines([{"input_ids": ids[0]} | row])))

    assert "must not be shifted" in refusal(labels=[*ids[0][1:], -100])
    assert "is not as long" in refusal(labels=ids[0][1:])
    assert "whole numbers" in refusal(input_ids=[1, -100, 3])
    assert "id 999999" in refusal(labels=[*ids[0][:-1], 999_999])


def test_tokens_of_another_tokenizer_are_told_by_the_text_beside_them(reader):
    text = "The ids of this text are kept beside it, and may be those of only a part of it."
    ids = reader.assets.tokenizer.encode(text, add_special_tokens=False)
    parts = [ids, ids[:-5], ids[5:-5]]
    assert [row["input_ids"] for row in reader.expected([{"text": text, "input_ids": part} for part in parts])] == parts
    other = reader.put("other.jsonl", lines([{"text": text, "input_ids": [each // 2 + 5 for each in ids]}]))
    assert "not its text in this model's tokens" in reader.refusal(other)


def test_trls_prompt_and_completion_learn_the_completion(reader):
    question, answer = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
    expected = reader.expected([{"messages": [question, answer]}])
    assert reader.expected([{"prompt": [question], "completion": [answer]}]) == expected
    name = reader.put("text.jsonl", lines([{"prompt": "Why?", "completion": "So."}]))
    assert reader.tokens(name) == expected
    [bare] = reader.tokens(name, "--use_chat_template", "false", swift=True)
    decode = reader.assets.tokenizer.decode
    assert decode(bare["input_ids"], skip_special_tokens=True) == "Why?So."
    assert decode([label for label in bare["labels"] if label >= 0], skip_special_tokens=True) == "So."


def test_tokenized_path_is_saved_for_the_datasets_library_and_trained_on(make_job):
    job = make_job(val_size=0.1, do_eval=True)
    folder = job.folder / "tokens"
    job.set(tokenized_path=str(folder), overwrite_output_dir=True)
    job.train()
    losses = job.logged("loss"), job.logged("eval_loss")
    saved = datasets.load_from_disk(folder)
    for split, rows in zip(("train", "validation"), oracle.split(job.rows(), 0.1), strict=True):
        assert [(tuple(row["input_ids"]), tuple(row["labels"])) for row in saved[split]] == list(rows)
    assert "not those of the job's data" in program.only_error(job.train("cutoff_len=20", check=False))
    job.train("dataset=null", "val_size=0")
    assert (job.logged("loss"), job.logged("eval_loss")) == losses
    for change, cause in (("template=alpaca", 'is "alpaca"'), ("add_tokens=zzzz", "another tokenizer")):
        assert cause in program.only_error(job.train("dataset=null", change, check=False))


@pytest.mark.parametrize("packing", [False, True])
def test_a_job_resumes_from_its_tokenized_path_once_the_data_is_gone(make_job, packing):
    job = make_job(val_size=0.1, max_steps=2, save_strategy="steps", save_steps=1, packing=packing, cutoff_len=128)
    data = job.own_copy("dataset_dir")
    job.set(tokenized_path=str(job.folder / "tokens"))
    job.train()
    losses = job.logged("loss")
    job.plan("seed=7")
    shutil.rmtree(data)
    job.train(f"resume_from_checkpoint={job.output / 'checkpoint-1'}")
    assert job.logged("loss") == losses
    job.plan("seed=7", "streaming=true")
    for change, cause in (("cutoff_len=20", "cutoff_len was 128 and is 20"), ("dataset=other", "dataset was")):
        assert cause in program.only_error(job.train(change, "overwrite_output_dir=true", check=False))


def test_a_streamed_job_saves_no_tokens(make_job):
    job = make_job(max_steps=1, streaming=True)
    assert "no tokens are saved" in job.train(f"tokenized_path={job.folder / 'tokens'}").stderr
    assert not (job.folder / "tokens").exists()


def test_another_programs_tokens_are_trained_on_unless_they_are_known_to_be_stale(reader, hub):
    flags = ("--tokenized_path", "tokens")
    datasets.Dataset.from_list(reader.expected(ROWS)[::-1]).save_to_disk(reader.folder / "tokens")
    same, more = reader.put("same.jsonl", lines(ROWS)), reader.put("more.jsonl", lines(ROWS + OTHERS))
    for name in (same, more, reader.put("empty.jsonl", b""), "gone.jsonl", "unlisted", f"{DATA_ID}:large", "null"):
        assert reader.count(name, *flags) == 3
    assert not hub.downloaded()
    assert "only 3 rows in common" in reader.run("plan", more, *flags).stderr
    for other in ((reader.put("other.jsonl", lines(OTHERS)),), (same, "--train_on_prompt", "true")):
        assert "not those of the job's data" in reader.refusal(*other, *flags, command="plan")
    assert reader.count("other.jsonl", *flags, "--packing", "true") == 3


def test_self_cognition_rows_get_the_models_name(reader):
    rows = [{"query": "Who?", "response": "{{NAME}} by {{AUTHOR}}", "tag": tag} for tag in ("zh", "en")]
    reader.put("self-cognition/rows.jsonl", lines(rows))
    flags = ("--model_name", "Xiao", "Robot", "--model_author", "us")
    expected = [{"query": "Who?", "response": f"{name} by us"} for name in ("Xiao", "Robot")]
    assert reader.tokens("self-cognition", *flags, swift=True) == reader.expected(expected, swift=True)
    assert "--model_name" in reader.refusal("self-cognition", swift=True)
