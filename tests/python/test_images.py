"""Rows with images: their spellings, sizes and pixels, and what becomes of bad ones. test_towers.py has the losses."""

import base64
import functools
import http.server
import io
import json
import math
import os
import random
import re
import runpy
import shutil
import struct
import subprocess
import sys
import threading
import zlib

import numpy as np
import pyarrow as pa
import pytest
import torch
from peft import PeftModel
from PIL import Image, ImageOps, PngImagePlugin
from pyarrow import parquet
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, ProcessorMixin
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

import program
import tiny_vision

sys.path.insert(0, str(program.ROOT / "python"))
from shardfit._companion import images as decoder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def made(family="qwen2_5_vl"):
        folder = tmp_path_factory.mktemp(family)
        tiny_vision.make(family, folder)
        return folder

    return made


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def chat_row(prompt="<image>What?", answer="This.", **fields):
    return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}], **fields}


def write_rows(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def job(base, **keys):
    keys = {"model_name_or_path": base, "dataset": "rows.jsonl", "template": "qwen2_vl", **keys}
    return [f"{key}={value}" for key, value in keys.items() if value is not None]


def preview(folder, *arguments, **options):
    shown = program.run("preview", *arguments, "--json", "--rows", 1000, cwd=folder, **options)
    return [json.loads(line) for line in shown.stdout.splitlines()], shown.stderr


def train(folder, base, check=True, **keys):
    usual = {"do_train": True, "finetuning_type": "full", "max_steps": 1, "logging_steps": 1, "output_dir": "out"}
    usual |= {"overwrite_output_dir": True, "save_strategy": "no", "disable_shuffling": True}
    return program.run("train", *job(base, **usual | keys), "--device", "cpu", cwd=folder, check=check)


def chat(folder, subject, lines, *flags, env=None):
    command = [program.PROGRAM, "chat", subject, "--device", "cpu", "--temperature", "0", "--json", *flags]
    variables = os.environ | (env or {})
    said = subprocess.run(command, input=lines, cwd=folder, env=variables, capture_output=True, text=True, check=False)
    assert said.returncode == 0, said.stderr
    return [json.loads(line) for line in said.stdout.splitlines()]


def first_loss(folder):
    return json.loads((folder / "out/trainer_state.json").read_text())["log_history"][0]["loss"]


def seen(image):
    return image["resized_width"], image["resized_height"]


def as_llama_factory(size, most, least, processor):
    """On blank images, with Pillow and transformers' processor."""
    for limit, is_off in ((most, int.__gt__), (least, int.__lt__)):
        if is_off(math.prod(size), limit):
            size = [int(side * math.sqrt(limit / math.prod(size))) for side in size]
    width, height = (max(side, 28) for side in size)
    width = 180 * height if width > 200 * height else width
    height = 180 * width if height > 200 * width else height
    side, limits = processor.patch_size * processor.merge_size, processor.size
    return smart_resize(height, width, side, limits["shortest_edge"], limits["longest_edge"])[::-1]


def as_swift(size, most, side, tokens):
    width, height = size
    if most and width * height > most:
        shrunk = math.sqrt(most / (width / height))
        width, height = int(shrunk * (width / height)), int(shrunk)
    return smart_resize(height, width, side, 4 * side * side, tokens * side * side)[::-1]


@pytest.fixture(scope="module")
def sized(tmp_path_factory):
    """A folder with rows of 200 sizes, some of which lie halfway between two numbers of tokens."""
    folder, draws = tmp_path_factory.mktemp("sizes"), random.Random(17)
    sizes = [(42, 70), (70, 98), (48, 80), (80, 112), (1920, 1080), (768, 768), (769, 768), (20, 1500)]
    sizes += [tuple(round(math.exp(draws.uniform(3, 7.6))) for _ in "wh") for _ in range(200 - len(sizes))]
    for number, size in enumerate(sizes):
        Image.new("1", size).save(folder / f"{number}.png", compress_level=1)
    write_rows(folder, [chat_row(images=[f"{number}.png"]) for number in range(len(sizes))])
    return folder, sizes


@pytest.mark.parametrize(("family", "most"), [("qwen2_5_vl", None), ("qwen3_vl", 100_000)])
def test_sizes_are_llama_factorys(model, sized, family, most):
    folder, sizes = sized
    rows, _ = preview(folder, *job(model(family), image_max_pixels=most))
    processor = AutoImageProcessor.from_pretrained(model(family))
    assert [seen(row["images"][0]) for row in rows] == [
        as_llama_factory(size, most or 768**2, 32**2, processor) for size in sizes
    ]
    token = json.loads((model(family) / "config.json").read_text())["image_token_id"]
    area = (processor.patch_size * processor.merge_size) ** 2
    assert [row["input_ids"].count(token) for row in rows] == [
        math.prod(seen(row["images"][0])) // area for row in rows
    ]


@pytest.mark.parametrize(
    ("family", "flags", "env", "most", "tokens"),
    [
        ("qwen2_5_vl", ["--max_pixels", 200_000], {}, 200_000, 16384),
        ("qwen2_5_vl", [], {"MAX_PIXELS": 602112}, None, 768),
        ("qwen3_vl", ["--model_kwargs", '{"image_max_token_num": 500}'], {"MAX_PIXELS": 602112}, None, 500),
    ],
)
def test_sizes_are_ms_swifts(model, sized, family, flags, env, most, tokens):
    folder, sizes = sized
    flags = ["sft", "--model", model(family), "--dataset", "rows.jsonl", "--template", family, *flags]
    rows, _ = preview(folder, *flags, "--max_length", 4000, env=env)
    processor = AutoImageProcessor.from_pretrained(model(family))
    side = processor.patch_size * processor.merge_size
    assert [seen(row["images"][0]) for row in rows] == [as_swift(size, most, side, tokens) for size in sizes]


def test_every_spelling_gives_the_same_row(model, tmp_path):
    (tmp_path / "media").mkdir()
    file = tmp_path / "media/a.png"
    noise(60, 90).save(file)
    coded, what = base64.b64encode(file.read_bytes()).decode(), {"type": "text", "text": "What?"}
    for name in ("cafe\u0301.png", "th\u00e9.png"):  # The rows write the accent in the other way.
        shutil.copy(file, tmp_path / name)
    rows = [
        chat_row(images=["a.png"]),
        chat_row(image=str(file)),
        chat_row("What?", images=["media\\a.png"]),
        chat_row(images="['a.png']"),
        chat_row(images=[coded]),
        chat_row(images=["~/media/a.png"]),
        chat_row(images=["caf\u00e9.png"]),
        chat_row(images=["the\u0301.png"]),
        chat_row(images=[shutil.copy(file, tmp_path / ("Qk" + 40 * "x")).name]),  # As a BMP in base64 begins.
        chat_row(images=[{"bytes": None, "path": f"file://{file}"}]),
        chat_row([{"type": "image"}, what], images=["a.png"]),
        chat_row([{"type": "image", "image": "a.png"}, what]),
        chat_row([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{coded}"}}, what]),
        chat_row([{"type": "image", "source": {"type": "base64", "data": coded}}, what]),
        chat_row("<img>a.png</img>What?"),
        {"messages": [{"role": "user", "content": "What?", "images": [coded]}, chat_row()["messages"][1]]},
        {"query": "<image>What?", "response": "This.", "images": ["a.png"]},
    ]
    write_rows(tmp_path, rows)
    in_ascii = {"LC_ALL": "C", "PYTHONUTF8": 0, "PYTHONCOERCECLOCALE": 0}
    shown, _ = preview(tmp_path, *job(model(), media_dir="media"), env={"HOME": tmp_path, **in_ascii})

    table = [{"instruction": "<image>What?", "output": "This.", "photo": {"bytes": file.read_bytes(), "path": "x"}}]
    parquet.write_table(pa.Table.from_pylist(table), tmp_path / "rows.parquet")
    entry = {"file_name": "rows.parquet", "columns": {"prompt": "instruction", "response": "output", "images": "photo"}}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"table": entry}))
    shown += preview(tmp_path, *job(model(), dataset="table", dataset_dir="."))[0]
    assert len(shown) == len(rows) + 1
    for row in shown:
        assert row["input_ids"] == shown[0]["input_ids"]
        assert [(image["width"], image["height"]) for image in row["images"]] == [(60, 90)]

    text = program.run("preview", *job(model(), media_dir="media"), "--rows", 1, cwd=tmp_path).stdout
    image = shown[0]["images"][0]
    assert 'a.png": 60x90, seen as {}x{}, {} tokens'.format(*seen(image), image["tokens"]) in text


def saved(image, file, **options):
    image.save(file, **options)
    return str(file)


def decoded(source):
    facts = decoder.measure(source)
    rgb = decoder.pixels(source, facts["digest"], [])
    return np.frombuffer(rgb, np.uint8).reshape(facts["height"], facts["width"], 3).astype(int)


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_upright(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    source = saved(noise(48, 32), tmp_path / f"a.{kind}", exif=exif)
    with Image.open(source) as image:
        np.testing.assert_array_equal(decoded(source), ImageOps.exif_transpose(image))
    assert decoded(source).shape[:2] == ((48, 32) if orientation > 4 else (32, 48))


def test_every_mode_looks_as_in_a_viewer(tmp_path):
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    ramp = np.stack([grey] * 3, axis=2).astype(int)
    ink = Image.fromarray(np.stack([0 * grey] * 3 + [255 - grey], axis=2))  # Black, and ever more transparent.
    history = PngImagePlugin.PngInfo()
    history.add_text("history", "x" * 3_000_000, zip=True)
    for source in (
        saved(Image.fromarray(grey), tmp_path / "grey.png"),
        saved(Image.fromarray(grey), tmp_path / "edited.png", pnginfo=history),
        saved(Image.fromarray(grey.astype(np.float32) / 255), tmp_path / "float.tiff"),
        saved(Image.fromarray(grey.astype(np.uint16) * 257), tmp_path / "deep.pgm"),
        saved(Image.fromarray(grey).convert("P"), tmp_path / "palette.gif"),
        saved(Image.fromarray(grey.astype(np.uint16) * 257), tmp_path / "deep.png"),
        saved(Image.fromarray(grey.astype(">u2") * 257), tmp_path / "deep.tiff"),
        saved(ink, tmp_path / "alpha.png"),
        saved(ink.convert("LA"), tmp_path / "grey-alpha.png"),
        saved(ink, tmp_path / "alpha.webp", lossless=True),
    ):
        np.testing.assert_array_equal(decoded(source), ramp, source)
    print_ready = saved(Image.new("RGB", (16, 16), (200, 30, 60)).convert("CMYK"), tmp_path / "cmyk.jpg", quality=100)
    assert np.abs(decoded(print_ready) - (200, 30, 60)).max() <= 1
    assert (decoded(saved(Image.new("P", (4, 4)), tmp_path / "clear.png", transparency=0)) == 255).all()


def processed(folder, messages, pictures):
    """Qwen's processors have a part for videos, which needs torchvision. A blank stands in for it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ProcessorMixin, "check_argument_for_proper_class", lambda *_: None)
        processor = AutoProcessor.from_pretrained(folder, backend="pil", video_processor="")
    text = processor.apply_chat_template(messages)
    return dict(processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt"))


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_resized_pixels_and_the_saved_processor_give_the_runs_loss(model, tmp_path, family):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise(150, 101).save(tmp_path / "a.jpg", exif=exif)
    noise(45, 70, seed=1).save(tmp_path / "b.png")
    write_rows(tmp_path, [chat_row("One<image>and<image>two", images=["a.jpg", "b.png"])])
    keys = {"template": tiny_vision.TEMPLATES[family], "image_max_pixels": 10_000}
    [row], _ = preview(tmp_path, *job(model(family), **keys))
    train(tmp_path, model(family), learning_rate=0, **keys)

    with Image.open(tmp_path / "a.jpg") as photo:
        pictures = [ImageOps.exif_transpose(photo).resize((82, 121)), noise(45, 70, seed=1)]
    text = [{"type": "text", "text": word} for word in ("One", "and", "two")]
    messages = chat_row([text[0], {"type": "image"}, text[1], {"type": "image"}, text[2]])["messages"]
    inputs = processed(tmp_path / "out", messages, pictures)
    assert inputs["input_ids"][0].tolist() == row["input_ids"]
    tuned = AutoModelForImageTextToText.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert first_loss(tmp_path) == pytest.approx(
        tuned(**inputs, labels=torch.tensor([row["labels"]])).loss.item(), 1e-5
    )


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_models_own_template_gives_its_processors_tokens(model, tmp_path, family):
    noise(300, 200).save(tmp_path / "a.png")
    row = chat_row([{"type": "image"}, {"type": "text", "text": "What?"}], images=["a.png"])
    write_rows(tmp_path, [row])
    [shown], _ = preview(tmp_path, *job(model(family), template=None))
    inputs = processed(model(family), row["messages"], [noise(300, 200)])
    assert shown["input_ids"] == inputs["input_ids"][0].tolist()


def test_chat_with_an_adapter_on_the_tower_answers_as_peft_does(model, tmp_path):
    noise(60, 90).save(tmp_path / "a.png")
    write_rows(tmp_path, [chat_row(images=["a.png"])])
    train(tmp_path, model(), finetuning_type="lora", freeze_vision_tower=False, learning_rate=0.05)
    [reply] = chat(tmp_path, "out", "/image a.png\nWhat is <image>?\n", "--max_new_tokens", "6")

    parts = [{"type": "text", "text": "What is "}, {"type": "image"}, {"type": "text", "text": "?"}]
    inputs = processed(tmp_path / "out", chat_row(parts)["messages"], [noise(60, 90)])
    size = len(reply["input_ids"])
    assert reply["input_ids"] == inputs["input_ids"][0, :size].tolist()
    inputs |= {name: inputs[name][:, :size] for name in ("input_ids", "attention_mask", "mm_token_type_ids")}
    tuned = PeftModel.from_pretrained(tiny_vision.load(model()), tmp_path / "out")
    assert tuned.generate(**inputs, do_sample=False, max_new_tokens=6)[0, size:].tolist() == reply["output_ids"]


def test_chat_sizes_images_as_the_run_did_unless_it_is_told_otherwise(model, tmp_path):
    noise(560, 560).save(tmp_path / "my photo.png")
    write_rows(tmp_path, [chat_row(images=["my photo.png"])])
    token = json.loads((model() / "config.json").read_text())["image_token_id"]

    def tokens(subject, *flags, env=None):
        [reply] = chat(tmp_path, subject, "/image my\\ photo.png\nWhat?\n", "--max_new_tokens", "1", *flags, env=env)
        return reply["input_ids"].count(token)

    train(tmp_path, model(), finetuning_type="lora", freeze_vision_tower=False, image_max_pixels=140**2)
    export = ["export", "--adapter_name_or_path", "out", "--template", "qwen2_vl", "--export_dir", "merged"]
    program.run(*export, cwd=tmp_path)
    assert [tokens("out"), tokens("merged"), tokens("out", "--image_max_pixels", str(280**2))] == [25, 25, 100]

    flags = ["--dataset", "rows.jsonl", "--max_steps", 1, "--output_dir", "swift", "--device", "cpu"]
    program.run("sft", "--model", model(), *flags, cwd=tmp_path, env={"IMAGE_MAX_TOKEN_NUM": 37})
    assert [tokens("swift"), tokens("swift", env={"MAX_PIXELS": str(50 * 28**2)})] == [36, 49]


def test_the_saved_template_takes_parts_as_datasets_and_servers_give_them(model, tmp_path):
    write_rows(tmp_path, [chat_row("Only text")])
    train(tmp_path, model())
    parts = [{"type": "image"}, {"type": "video"}, {"type": "text", "text": "What?", "image": None}]
    text = AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(
        chat_row(parts)["messages"], tokenize=False
    )
    assert "user\n<|vision_start|><|image_pad|><|vision_end|><|vision_start|><|video_pad|><|vision_end|>What?<" in text


def header_only(width, height):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT", b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def half_of(kind):
    whole = io.BytesIO()
    noise(200, 200).save(whole, kind)
    return whole.getvalue()[: whole.tell() // 2]


def tiff_of(kind):
    whole = io.BytesIO()
    Image.fromarray(np.arange(256, dtype=kind).reshape(16, 16)).save(whole, "tiff")
    return whole.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "there is no image"),
        (b"<html>Not found</html>", "is no JPEG"),
        (half_of("jpeg"), "truncated"),
        (half_of("png"), "truncated"),
        (header_only(60_000, 60_000), "over 200,000,000 pixels"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (tiff_of(np.float32), "from 0 to 255, on no known scale"),
        (tiff_of(np.int32), "from 0 to 255, on no known scale"),
    ],
    ids=["missing", "text", "half a JPEG", "half a PNG", "huge", "pointer", "floats", "integers"],
)
def test_a_bad_image_is_named_with_its_row_before_the_run(model, tmp_path, content, cause):
    noise(56, 56).save(tmp_path / "good.png")
    noise(56, 56).save(tmp_path / "bad.png")
    write_rows(tmp_path, [chat_row(images=["good.png"])] * 30 + [chat_row(images=["bad.png"])])
    preview(tmp_path, *job(model()))  # The token cache must not vouch for a file that changes afterwards.
    (tmp_path / "bad.png").unlink()
    if content:
        (tmp_path / "bad.png").write_bytes(content)
    result = train(tmp_path, model(), check=False)
    assert result.returncode == 2
    assert all(part in program.only_error(result) for part in ("rows.jsonl:31", "bad.png", cause))
    assert not (tmp_path / "out").exists()


def test_the_web_is_asked_only_if_the_job_allows_it(model, tmp_path):
    noise(56, 84).save(tmp_path / "a.png")
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        write_rows(tmp_path, [chat_row(images=[f"http://127.0.0.1:{server.server_port}/a.png?key=secret"])])
        error = program.only_error(train(tmp_path, model(), check=False))
        assert "allow_image_urls" in error and "secret" not in error and not asked
        [row], _ = preview(tmp_path, *job(model(), allow_image_urls=True), env={"no_proxy": "127.0.0.1"})
        server.shutdown()
    assert asked and row["images"][0]["height"] == 84
    train(tmp_path, model(), allow_image_urls=True)  # From the token cache.


def test_what_cannot_be_trained_on_is_named(model, tmp_path):
    noise(56, 56).save(tmp_path / "a.png")
    bad = [
        (chat_row("<video>What?", videos=["a.mp4"]), '"videos", and video and audio are not trained on'),
        (chat_row([{"type": "input_audio"}]), '"input_audio", and video and audio'),
        (chat_row("<image><image>", images=["a.png"]), "more <image> tags than images"),
        (chat_row([{"type": "image"}]), "more <image> tags than images"),
        (chat_row(images=[None]), "one of its images is null"),
        (chat_row(images=["a.png", "a.png"]), "fewer <image> tags than images"),
        (chat_row("<image><|image_pad|>", images=["a.png"]), "only an image may bring"),
        (chat_row(images=["a.png"], objects={"bbox": [[1, 2, 3, 4]]}), '"objects"'),
    ]
    write_rows(tmp_path, [chat_row("Only text")] + [row for row, _ in bad])
    rows, remarks = preview(tmp_path, *job(model()))
    assert len(rows) == 1 and "images" not in rows[0]
    assert [cause for _, cause in bad if cause not in remarks] == []


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (chat_row("<video>What?", videos=["a.mp4"]), '"videos"'),
        (chat_row([{"type": "input_audio"}]), '"input_audio"'),
        (chat_row("<audio>What?", audio_path="a.wav"), '"audio_path"'),
        (chat_row("<ref-object>", images=["a.png"], objects={"ref": ["cat"]}), '"objects"'),
    ],
    ids=["column", "part", "tag", "objects"],
)
def test_one_row_with_video_or_audio_stops_the_job_unless_it_may_lose_rows(model, tmp_path, row, named):
    other_faults = [chat_row([{"type": f"image_{kind}"}]) for kind in range(11)]  # More than are listed by name.
    write_rows(tmp_path, [chat_row("Only text")] * 188 + other_faults + [row])
    assert "188 rows to train on" in train(tmp_path, model(), max_dropped_rows=0.06, output_dir="allowed").stderr
    result = train(tmp_path, model(), check=False)  # From the token cache.
    assert result.returncode == 2 and not (tmp_path / "out").exists()
    assert all(part in program.only_error(result) for part in ("rows.jsonl:200", named, "`max_dropped_rows` to 0.06"))
    assert "`train` would refuse this job" in preview(tmp_path, *job(model()))[1]


def test_an_image_that_is_not_read_is_never_passed_over_in_silence(model, tmp_path):
    noise(56, 56).save(tmp_path / "a.png")
    cell = {"bytes": base64.b64encode((tmp_path / "a.png").read_bytes()).decode()}
    rows = {
        'left out because the image in "image_path" is not read': [chat_row("Is <image> red?", image_path="a.png")],
        'left out because the image in "photo" is not read': [chat_row(photo=cell)],
        "left out because it has more <image> tags": [chat_row(), chat_row("Is <image> red?", image=None)],
        'in 1 row the image in "file_name" is not read': [chat_row("What?", file_name="a.png")],
        "in 1 row <image> stays text": [chat_row("What does <image> do in SVG?")],
        "in 1 row <img>...</img> is not read": [chat_row("Parse <img>b.png</img>")],
    }
    page = chat_row(answer="<video></video>", image=cell)
    write_rows(tmp_path, [*(row for some in rows.values() for row in some), page])
    shown, remarks = preview(tmp_path, *job(model()))
    assert len(shown) == 4 and [cause for cause in rows if cause not in remarks] == []
    assert "2 rows left out because it has more" in remarks

    write_rows(tmp_path, [chat_row("Picture 1: <img>a.png</img>\nPicture 2: <img>b.png</img>\nWhat?")])
    assert re.search(r"rows.jsonl:1: there is no image .*b.png", program.only_error(train(tmp_path, model(), False)))

    write_rows(tmp_path, [{"instruction": "What?", "output": "This.", "images": ["a.png"]}])
    (tmp_path / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.jsonl"}}))
    assert '"columns" has no "images"' in preview(tmp_path, *job(model(), dataset="rows", dataset_dir="."))[1]


def test_a_row_that_was_too_long_comes_back_once_its_image_is_smaller(model, tmp_path):
    noise(56, 56).save(tmp_path / "small.png")
    noise(560, 560).save(tmp_path / "large.png")
    write_rows(tmp_path, [chat_row(images=["small.png"])] * 3 + [chat_row(images=["large.png"])])
    assert "3 rows to train on" in train(tmp_path, model(), cutoff_len=100).stderr
    noise(56, 56).save(tmp_path / "large.png")
    assert "4 rows to train on" in train(tmp_path, model(), cutoff_len=100).stderr


@pytest.mark.parametrize("how", [{}, {"mask_history": True}, {"train_on_prompt": True}, "left", "right"], ids=str)
def test_a_row_is_never_cut_inside_an_image(model, tmp_path, how):
    draws, config = random.Random(3), json.loads((model() / "config.json").read_text())
    for number in range(4):
        noise(56 + 56 * number, 112).save(tmp_path / f"{number}.png")

    def words():
        return "word " * draws.randint(1, 12)

    rows = []
    for _ in range(80):
        turns = [chat_row(f"{words()}<image>{words()}", words())["messages"] for _ in range(draws.randint(1, 3))]
        messages = [message for turn in turns for message in turn]
        rows.append({"messages": messages, "images": [f"{draws.randrange(4)}.png" for _ in turns]})
    write_rows(tmp_path, rows)
    swift = ["sft", "--model", model(), "--dataset", "rows.jsonl", "--template", "qwen2_5_vl", "--max_length", 130]
    flags = [*swift, "--truncation_strategy", how] if isinstance(how, str) else job(model(), cutoff_len=130, **how)
    shown, _ = preview(tmp_path, *flags)
    start, token, end = (config[f"{name}_token_id"] for name in ("vision_start", "image", "vision_end"))
    assert sum(len(row["input_ids"]) == 130 for row in shown) > 10
    for row in shown:
        ids, images = row["input_ids"], row["images"]
        assert len(ids) <= 130 and token not in row["labels"]
        assert ids.count(token) == sum(image["tokens"] for image in images)
        for image in images:
            assert ids[image["first_token"] - 1 :][: image["tokens"] + 2] == [start, *[token] * image["tokens"], end]


def test_pairs_and_rated_rows_keep_their_images(model, tmp_path):
    for seed, name in enumerate("ab"):
        noise(56, 56, seed).save(tmp_path / f"{name}.png")
    pair = chat_row(images=["a.png"], rejected_response="That.")
    write_rows(tmp_path, [pair, {**pair, "rejected_response": "This.", "rejected_images": ["b.png"]}])
    rows, _ = preview(tmp_path, *job(model(), stage="dpo"))
    names = [[row[f"{side}_images"][0]["path"][-5] for side in ("chosen", "rejected")] for row in rows]
    assert names == [["a", "a"], ["a", "b"]]
    train(tmp_path, model(), stage="dpo")
    assert first_loss(tmp_path) == pytest.approx(math.log(2), abs=1e-5)

    write_rows(tmp_path, [chat_row(answer=name, images=[f"{name}.png"], label=name == "a") for name in "ab"])
    train(tmp_path, model(), stage="kto")
    assert first_loss(tmp_path) == pytest.approx(0.5, abs=1e-5)


def test_saved_tokens_keep_their_images(model, tmp_path):
    noise(60, 90).save(tmp_path / "a.png")
    write_rows(tmp_path, [chat_row(images=["a.png"]), chat_row("Only text")])
    train(tmp_path, model(), tokenized_path="tokens")
    loss = first_loss(tmp_path)
    train(tmp_path, model(), tokenized_path="tokens", dataset=None)
    assert first_loss(tmp_path) == loss


def test_a_plan_without_the_data_assumes_the_largest_images(model, tmp_path):
    arguments = job(model(), dataset="elsewhere/rows", image_max_pixels=28 * 28 * 100)
    result = program.run("plan", *arguments, "--gpus", "1xH100", cwd=tmp_path)
    assert "assumed to be full of images of" in result.stderr


def test_a_cpu_has_room_to_decode_photos_without_being_told(model, tmp_path):
    Image.new("RGB", (4000, 3000)).save(tmp_path / "a.jpg")
    write_rows(tmp_path, [chat_row(images=["a.jpg"])] * 40)
    assert program.plan(*job(model(), per_device_train_batch_size=40), "--device", "cpu", cwd=tmp_path)["fits"]


def test_the_example_learns_to_name_colours(tmp_path, monkeypatch):
    example = program.ROOT / "examples/vision"
    monkeypatch.setattr(sys, "argv", ["make.py", str(tmp_path / "saves/colours")])
    runpy.run_path(example / "make.py", run_name="__main__")
    flags = ["do_predict=true", "predict_with_generate=true", "do_sample=false", "max_new_tokens=4"]
    program.run("train", example / "job.yaml", "--device", "cpu", *flags, cwd=tmp_path)
    tuned = tmp_path / "saves/colours/tuned"
    answers = [json.loads(line) for line in (tuned / "generated_predictions.jsonl").read_text().splitlines()]
    assert len(answers) == 16 and all(answer["predict"] == answer["label"].strip() for answer in answers)

    colours = ["red", "green", "blue", "yellow"]
    lines = "".join(f"/image saves/colours/{colour}.png\nWhat colour is this?\nclear\n" for colour in colours)
    assert [reply["response"] for reply in chat(tmp_path, example / "job.yaml", lines)] == colours
