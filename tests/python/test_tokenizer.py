"""Token ids equal those of the tokenizers library, read from the same tokenizer.json."""

import base64
import json
import random
import subprocess
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

ROOT = Path(__file__).resolve().parents[2]
ENCODE = ROOT / "build/tests/cpp/encode"
CORPUS = ROOT.parent / "shared/corpus"

QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_PATTERN = QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")

# Characters of Unicode 3.2, which every table on both sides knows, and which cover each rule of NFC.
OLD_CHARACTERS = [c for c in map(chr, range(0x30000)) if unicodedata.ucd_3_2_0.category(c) not in ("Cn", "Cs", "Co")]
MARKS = [c for c in OLD_CHARACTERS if unicodedata.combining(c)]
FRAGMENTS = [
    *" \t\n\r\v\f\0\x04\x1c\x7f\x85\xa0\u180e\u2003\u200b\u200d\u2028\u3000\ufeff",
    *"abex_-.,'\"<|>07²½Ⅷ٣Ⓐßſé\u212b中文。🙂🏽가각\u1100\u1161\u11a7\u11a8\u0301\u0323",
    *("  ", "\r\n", "'s", "'LL", "'ſ", " the", "ing", "12345", "e\u0301", "ab", "<x>", "<x>>", "[y]"),
    *("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|im_"),
]


def random_texts(count):
    rng = random.Random(1)
    pools = [FRAGMENTS] * 8 + [OLD_CHARACTERS, MARKS]
    return ["".join(rng.choice(rng.choice(pools)) for _ in range(rng.randrange(30))) for _ in range(count)]


def strings_in(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.items() if isinstance(value, dict) else value:
            yield from strings_in(list(item) if isinstance(item, tuple) else item)


def corpus_file(name):
    if not (CORPUS / name).exists():
        pytest.skip("../shared is absent")
    return CORPUS / name


def ask(folder, requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    done = subprocess.run([ENCODE, folder], input=lines.encode(), capture_output=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_same_ids(folder, oracle, texts):
    expected = oracle.encode_batch_fast(texts, add_special_tokens=False)
    answers = zip(texts, ask(folder, texts), expected, strict=True)
    wrong = sorted((text for text, ids, encoding in answers if ids != encoding.ids), key=len)
    assert not wrong, f"{len(wrong)} of {len(texts)} texts differ; the shortest is {wrong[0][:200]!a}"


def load(folder):
    return folder, Tokenizer.from_file(str(folder / "tokenizer.json"))


def save(folder, document):
    (folder / "tokenizer.json").write_text(json.dumps(document, ensure_ascii=False), encoding="utf-8")
    return load(folder)


def byte_level(*steps):
    return pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def document_for(vocab, merges, pattern, specials, normalizer=None, **flags):
    tokenizer = Tokenizer(models.BPE(**flags))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = byte_level(pre.Split(Regex(pattern), "isolated"))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    document = json.loads(tokenizer.to_str())
    document["model"] |= {"vocab": vocab, "merges": merges}
    for token in document["added_tokens"]:
        token["id"] += len(vocab)
    return document


@pytest.fixture(scope="module")
def qwen_ranks():
    """Qwen's tokens in their byte-level spelling, and for each the ways to cut it into two others, in rank order."""
    unprintable = [*range(33), *range(127, 161), 173]
    spelling = {byte: 0x100 + i for i, byte in enumerate(unprintable)}
    lines = corpus_file("tokenizers/qwen/qwen.tiktoken").read_text().splitlines()
    vocab = {base64.b64decode(t).decode("latin-1").translate(spelling): int(r) for t, r in map(str.split, lines)}
    cuts = [[(t[:i], t[i:]) for i in range(1, len(t)) if t[:i] in vocab and t[i:] in vocab] for t in vocab]
    return vocab, cuts


@pytest.fixture(scope="module")
def smollm2():
    """Digits, then ByteLevel's own pattern. Some bytes have no token."""
    return load(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")).parent)


@pytest.fixture(scope="module")
def qwen2(qwen_ranks, tmp_path_factory):
    """NFC, and merges as strings."""
    vocab, cuts = qwen_ranks
    merges = [" ".join(pair) for pairs in cuts for pair in pairs]
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    return save(
        tmp_path_factory.mktemp("qwen2"), document_for(vocab, merges, QWEN_PATTERN, specials, normalizers.NFC())
    )


@pytest.fixture(scope="module")
def llama3(smollm2, tmp_path_factory):
    """Llama 3's pipeline, and merges as pairs. Every tenth merge is left out, so that ignore_merges matters."""
    model = json.loads(smollm2[1].to_str())["model"]
    merges = [pair for rank, pair in enumerate(model["merges"]) if rank % 10 != 9]
    vocab = model["vocab"] | {digits: len(model["vocab"]) + i for i, digits in enumerate(["12", "123", "45", "202"])}
    document = document_for(vocab, merges, LLAMA3_PATTERN, ["<|eot_id|>"], ignore_merges=True)
    return save(tmp_path_factory.mktemp("llama3"), document)


@pytest.fixture(params=["smollm2", "qwen2", "llama3"])
def family(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def corpus_texts():
    texts = set()
    for path in corpus_file("data").iterdir():
        content = path.read_text(encoding="utf-8")
        if path.suffix == ".json":
            texts.update(strings_in(json.loads(content)))
        elif path.suffix == ".jsonl":
            texts.update(strings_in([json.loads(line) for line in content.split("\n") if line]))
        else:
            texts.add(content)
    assert len(texts) > 5000
    return sorted(texts)


def test_every_string_of_the_corpus_gives_the_same_ids(family, corpus_texts):
    assert_same_ids(*family, corpus_texts)


def test_random_unicode_and_long_runs_give_the_same_ids(family):
    runs = [unit * 5000 + tail for unit in (" ", "\n ", "ab", "=", "中", "7", "\u0301\u0323") for tail in ("", "x")]
    assert_same_ids(*family, random_texts(4000) + runs)


def test_any_ids_decode_to_the_same_text(family):
    folder, oracle = family
    rng = random.Random(2)
    size = oracle.get_vocab_size()
    ranges = [range(300), range(size), range(size - 5, size + 5)]  # Single bytes; anything; added and spare ids.
    rows = [[rng.choice(rng.choice(ranges)) for _ in range(rng.randrange(12))] for _ in range(2000)]
    assert ask(folder, rows) == oracle.decode_batch(rows, skip_special_tokens=False)


def test_qwen_gives_the_ids_that_its_authors_publish(qwen2):
    assert ask(qwen2[0], ['print("<|endoftext|>")']) == [[1350, 445, 151643, 899]]


@pytest.fixture(scope="module")
def small():
    """Trained with no splitting, so that merges cross every kind of boundary and a wrong cut changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = byte_level()
    trainer = trainers.BpeTrainer(vocab_size=2500, initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(random_texts(1000), trainer)
    return tokenizer.to_str()


def check(folder, tokenizer, texts):
    assert_same_ids(*save(folder, json.loads(tokenizer.to_str())), texts)


def test_nfc_agrees_on_every_old_character_and_its_decomposition(small, tmp_path):
    tokenizer = Tokenizer.from_str(small)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC()])
    texts = ["".join(OLD_CHARACTERS[i : i + 64]) for i in range(0, len(OLD_CHARACTERS), 64)]
    check(tmp_path, tokenizer, texts + [unicodedata.normalize("NFD", text) for text in texts] + ["가\u11a7"])


@pytest.mark.parametrize("behavior", ["isolated", "removed", "merged_with_previous", "merged_with_next", "contiguous"])
def test_each_split_behavior_cuts_at_the_same_places(small, tmp_path, behavior):
    tokenizer = Tokenizer.from_str(small)
    texts = random_texts(300)
    for pattern in (".", Regex(r"\s|\p{L}+"), Regex(r"\p{L}*"), Regex(r"(?=\p{N})")):
        for invert in (False, True):
            tokenizer.pre_tokenizer = byte_level(pre.Split(pattern, behavior, invert))
            check(tmp_path, tokenizer, texts)


@pytest.mark.parametrize("individual", [False, True])
@pytest.mark.parametrize("use_regex", [False, True])
def test_each_piece_gets_its_prefix_space(small, tmp_path, individual, use_regex):
    tokenizer = Tokenizer.from_str(small)
    steps = [pre.Digits(individual), pre.ByteLevel(add_prefix_space=True, use_regex=use_regex)]
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    tokenizer.add_tokens(["<x>"])
    check(tmp_path, tokenizer, random_texts(1000))


@pytest.mark.parametrize("seed", range(12))
def test_added_tokens_match_as_their_flags_say(small, tmp_path, seed):
    rng = random.Random(seed)
    tokenizer = Tokenizer.from_str(small)
    tokenizer.normalizer = normalizers.NFC()
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    for content in ("<x>", "<x>>", ">>", "[y]", "ab", "e\u0301", "\u212b", "中", "<|im_", "<|im_end|>"):
        tokenizer.add_tokens([AddedToken(content, **{flag: rng.random() < 0.5 for flag in flags})])
    tokenizer.add_tokens([AddedToken("  ", normalized=seed % 2 == 0, rstrip=seed % 3 == 0)])
    document = json.loads(tokenizer.to_str())
    document["added_tokens"][-1]["id"] += seed  # The library renumbers an id that leaves a gap.
    assert_same_ids(*save(tmp_path, document), random_texts(1000))


@pytest.mark.parametrize(("unknown", "fuse"), [(None, False), ("?", False), ("?", True)])
def test_bytes_without_a_token_are_dropped_or_unknown(small, tmp_path, unknown, fuse):
    document = json.loads(small)
    model = document["model"] | {"unk_token": unknown, "fuse_unk": fuse}
    missing = set("Ġxä¸")
    model["vocab"] = {token: i for token, i in model["vocab"].items() if missing.isdisjoint(token)}
    model["merges"] = [pair for pair in model["merges"] if missing.isdisjoint("".join(pair))]
    assert_same_ids(*save(tmp_path, document | {"model": model}), random_texts(1000))
