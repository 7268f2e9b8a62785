"""Token ids equal those of the tokenizers library, tiktoken, SentencePiece or transformers, from the same files."""

import base64
import json
import random
import re
import shutil
import subprocess
import unicodedata
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer, PreTrainedTokenizerFast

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
    *("▁", "<s>", "</s>", "<|end|>", "<|user|>", "<0x41>", "<n>", "<sop>", "[gMASK]", "sop"),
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


def ask(folder, requests, *added):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    command = [ENCODE, folder, *map(",".join, added)]
    done = subprocess.run(command, input=lines.encode(), capture_output=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_same_ids(folder, oracle, texts, *added):
    """`oracle` is a Tokenizer, or a function from a text to its ids."""
    if isinstance(oracle, Tokenizer):
        expected = [encoding.ids for encoding in oracle.encode_batch_fast(texts, add_special_tokens=False)]
    else:
        expected = map(oracle, texts)
    answers = zip(texts, ask(folder, texts, *added), expected, strict=True)
    wrong = sorted((text for text, ids, right in answers if ids != right), key=len)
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


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    for name in ("tokenizer.json", "vocab.json", "merges.txt", "config.json"):
        shutil.copyfile(hf_hub_download("distilbert/distilgpt2", name), folder / name)
    return load(folder)


@pytest.fixture(scope="module")
def phi3():
    """Llama 2's pipeline: Prepend and Replace, no words, and byte fallback."""
    return load(corpus_file("tokenizers/phi-3-mini"))


@pytest.fixture(params=["smollm2", "qwen2", "llama3", "gpt2", "phi3"])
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
    assert_same_text(*family)


def assert_same_text(folder, oracle):
    rng = random.Random(2)
    size = oracle.get_vocab_size()
    ranges = [range(300), range(size), range(size - 5, size + 5)]  # Single bytes; anything; added and spare ids.
    rows = [[rng.choice(rng.choice(ranges)) for _ in range(rng.randrange(12))] for _ in range(2000)]
    assert ask(folder, rows) == oracle.decode_batch(rows, skip_special_tokens=False)


def test_qwen3_5_keeps_combining_marks_in_their_words_as_transformers_does(tmp_path):
    texts = ["हिन्दी भाषा", "สวัสดี ครับ", "q\u0301q"]
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = byte_level()
    learner.train_from_iterator(
        texts, trainers.BpeTrainer(initial_alphabet=pre.ByteLevel.alphabet(), show_progress=False)
    )
    learned = json.loads(learner.to_str())["model"]
    _, qwen2 = save(tmp_path, document_for(learned["vocab"], learned["merges"], QWEN_PATTERN, ["<|endoftext|>"]))
    configure(tmp_path, tokenizer_class="Qwen2Tokenizer")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5"}))
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    assert all(oracle.encode(text) != qwen2.encode(text).ids for text in texts)
    assert_same_ids(tmp_path, oracle.encode, texts)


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


def small_characters(**flags):
    """As `small`, but of characters, and too few of them: the others fall back on bytes, or are unknown."""
    tokenizer = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(vocab_size=900, limit_alphabet=60, show_progress=False)
    tokenizer.train_from_iterator([text.replace(" ", "▁") for text in random_texts(500)], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    extra = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(flags.pop("bytes", 256)))]
    vocab = {token: i for i, token in enumerate(dict.fromkeys([*model["vocab"], *extra]))}
    flags = {"unk_token": "<unk>", "byte_fallback": True, "fuse_unk": True} | flags
    tokenizer = Tokenizer(models.BPE(vocab, list(map(tuple, model["merges"])), **flags))
    tokenizer.add_tokens([AddedToken("<x>", normalized=False), AddedToken("[y]", normalized=True)])
    return tokenizer


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("scheme", ["always", "first", "never"])
def test_metaspace_marks_cuts_and_restores_the_same_spaces(tmp_path, scheme, split):
    tokenizer = small_characters()
    metaspace = pre.Metaspace(prepend_scheme=scheme, split=split)
    tokenizer.pre_tokenizer = pre.Sequence([pre.Digits(), metaspace]) if split else metaspace
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    check(tmp_path, tokenizer, random_texts(1500))
    assert_same_text(tmp_path, tokenizer)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"bytes": 0xC8},
        {"ignore_merges": True},
        {"byte_fallback": False},
        {"byte_fallback": False, "fuse_unk": False},
    ],
    ids=str,
)
def test_gemmas_pipeline_agrees_whatever_becomes_of_unknown_characters(tmp_path, flags):
    tokenizer = small_characters(**flags)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    check(tmp_path, tokenizer, random_texts(1500))
    assert_same_text(tmp_path, tokenizer)


def test_normalizers_apply_in_order_and_to_added_tokens(tmp_path):
    tokenizer = small_characters()
    steps = [normalizers.Replace(Regex(r"\s+"), " "), normalizers.NFC(), normalizers.Prepend("▁")]
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    check(tmp_path, tokenizer, random_texts(1500))


def configure(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def about(folder, *added, **request):
    return ask(folder, [request], *added)[0]


@pytest.fixture(scope="module")
def mixed_texts(corpus_texts):
    return corpus_texts[::4] + random_texts(2000) + [" " * n + "a" + " " * n for n in (1, 2, 79, 80, 81, 82, 161)]


def ranks_oracle(pattern, specials):
    lines = corpus_file("tokenizers/qwen/qwen.tiktoken").read_text().splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, lines)}
    numbered = {token: i for i, token in enumerate(specials, len(ranks))}
    return tiktoken.Encoding("oracle", pat_str=pattern, mergeable_ranks=ranks, special_tokens=numbered)


def test_qwens_ranks_give_the_ids_of_tiktoken(corpus_texts):
    folder = corpus_file("tokenizers/qwen")
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{i}|>" for i in range(205))]
    oracle = ranks_oracle(QWEN_PATTERN, specials)
    texts = corpus_texts + random_texts(4000) + ["<|extra_204|><|extra_205|>", "<|im_end|>\u0338", "ab" * 3000]
    assert_same_ids(
        folder, lambda text: oracle.encode(unicodedata.normalize("NFC", text), allowed_special="all"), texts
    )
    ids, text, facts = ask(folder, ['print("<|endoftext|>")', [108386, 151645, 160], {}])
    assert ids == [1350, 445, 151643, 899]
    assert text == oracle.decode([108386, 151645, 160])
    assert (facts["size"], facts["named_tokens"], facts["leading"], facts["trailing"]) == (151851, {}, [], [])


@pytest.mark.parametrize("listed", [False, True])
def test_glm4s_ranks_give_the_ids_of_tiktoken(tmp_path, mixed_texts, listed):
    """Qwen's ranks stand in for GLM-4's own."""
    shutil.copyfile(corpus_file("tokenizers/qwen/qwen.tiktoken"), tmp_path / "tokenizer.model")
    specials = ["<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>", "<|system|>", "<|user|>"]
    decoder = {i: {"content": token, "special": True} for i, token in enumerate(specials, 151643)}
    configure(tmp_path, tokenizer_class="ChatGLM4Tokenizer", **({"added_tokens_decoder": decoder} if listed else {}))
    oracle = ranks_oracle(LLAMA3_PATTERN, specials)
    assert_same_ids(tmp_path, lambda text: oracle.encode(text, allowed_special="all"), mixed_texts)
    facts = about(tmp_path)
    assert (facts["leading"], facts["size"]) == ([151645, 151647], 151643 + (8 if listed else 14))


def around(specials, encode):
    """Cuts the tokens of `specials` out of a text, as the slow tokenizers of transformers do."""
    pattern = re.compile(f"({'|'.join(map(re.escape, specials))})")
    return lambda text: [
        i for part in pattern.split(text) if part for i in ([specials[part]] if part in specials else encode(part))
    ]


@pytest.mark.parametrize("images", [0, 20000])
def test_chatglm_6b_spells_out_white_space_and_counts_image_tokens(tmp_path, mixed_texts, images):
    source = corpus_file("tokenizers/chatglm-6b")
    shutil.copyfile(source / "ice_text.model", tmp_path / "ice_text.model")
    settings = json.loads((source / "tokenizer_config.json").read_text())
    configure(tmp_path, **{key: value for key, value in settings.items() if key != "num_image_tokens" or not images})
    pieces = sentencepiece.SentencePieceProcessor(str(source / "ice_text.model"))

    def encode(text):
        text = text.replace("\n", "<n>").replace("\t", "<|tab|>")
        return pieces.encode(re.sub(" {2,80}", lambda run: f"<|blank_{len(run[0])}|>", text))

    oracle = around({token: pieces[token] for token in ("<sop>", "<eop>", "[MASK]", "<pad>", "<unk>")}, encode)
    # "...." is ". ..." or "... ." at exactly the same score, and releases of SentencePiece choose differently. So the
    # same pieces must spell the same text, which fixes their order up to such ties.
    for text, found in zip(mixed_texts, ask(tmp_path, mixed_texts), strict=True):
        ours, theirs = pieces.id_to_piece([i - images for i in found]), pieces.id_to_piece(oracle(text))
        assert (sorted(ours), "".join(ours)) == (sorted(theirs), "".join(theirs))

    code = "def f():\n\tif a:\n" + " " * 83 + "return '🙂'<eop>"
    chinese, english, ids, facts = ask(tmp_path, ["你好", "Hello World! I am icetk.", code, {}])
    assert [i - images for i in chinese + english] == [5, 74874, 19316, 932, 35, 115, 344, 2881, 15955, 7]
    assert ask(tmp_path, [ids]) == [code]
    assert facts["trailing"] == [images + 130001, images + 130004]
    assert (facts["size"], facts["roles"]) == (images + 130344, ["<sop>", "<eop>", "<pad>"])


@pytest.fixture(scope="module")
def pieces(corpus_texts, tmp_path_factory):
    """A small SentencePiece model with the options of Llama 2."""
    prefix = tmp_path_factory.mktemp("pieces") / "tokenizer"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus_texts[::8]),
        model_prefix=str(prefix),
        model_type="bpe",
        vocab_size=2500,
        character_coverage=0.99,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return prefix.with_suffix(".model"), sentencepiece.SentencePieceProcessor(f"{prefix}.model")


@pytest.mark.parametrize("generation", [2, 3])
def test_chatglm2_and_3_have_their_special_tokens_after_the_pieces(tmp_path, pieces, mixed_texts, generation):
    path, processor = pieces
    shutil.copy(path, tmp_path)
    configure(tmp_path, tokenizer_class="ChatGLMTokenizer", name_or_path=f"THUDM/chatglm{generation}-6b")
    count = len(processor)
    specials = {"</s>": 2, "<unk>": 0} | ({"<|user|>": count + 6} if generation == 3 else {})
    assert_same_ids(tmp_path, around(specials, processor.encode), mixed_texts)
    facts = about(tmp_path)
    assert (facts["leading"], facts["roles"]) == ([count + 1, count + 3], ["", "</s>", "<unk>"])
    assert facts["size"] == count + (5 if generation == 2 else 9)


def test_a_model_of_no_known_class_follows_its_own_options(tmp_path, pieces, mixed_texts):
    shutil.copy(pieces[0], tmp_path)
    assert_same_ids(tmp_path, around({"<unk>": 0, "<s>": 1, "</s>": 2}, pieces[1].encode), mixed_texts)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"legacy": True, "add_bos_token": True},
        {"legacy": True, "add_prefix_space": False, "add_eos_token": True},
        {"legacy": False, "add_prefix_space": False},
    ],
    ids=str,
)
def test_llamas_pieces_give_the_ids_of_their_conversion(tmp_path, pieces, mixed_texts, settings):
    path, processor = pieces
    shutil.copy(path, tmp_path)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<x>": len(processor)}))
    configure(tmp_path, tokenizer_class="LlamaTokenizer", **settings)
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    assert_same_ids(tmp_path, oracle.backend_tokenizer, mixed_texts)
    assert_same_as_transformers(tmp_path, oracle)


def assert_same_as_transformers(folder, oracle, *added):
    assert_same_ids(folder, oracle.backend_tokenizer, random_texts(1000), *added)
    ids, facts = ask(folder, ["a", {}], *added)
    assert facts["leading"] + ids + facts["trailing"] == oracle.encode("a")
    assert facts["named_tokens"] == oracle.special_tokens_map
    assert facts["size"] == len(oracle)


@pytest.fixture(scope="module")
def llama_like():
    """In the pipeline that transformers' class for Llama builds, whatever the file says."""
    tokenizer = small_characters(unk_token=None)
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    ends = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
    framing = processors.TemplateProcessing("<s> <s> $A </s>", "$A $B", ends)
    tokenizer.post_processor = processors.Sequence([framing])
    return tokenizer


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": False, "add_eos_token": True},
        {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": True, "eos_token": "</s>"},
        {"tokenizer_class": "LlamaTokenizer", "pad_token": "sop", "additional_special_tokens": ["<n>", "ab"]},
        {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": ["<n>", "ab"], "image_token": "<sop>"},
        {"tokenizer_class": "TokenizersBackend", "extra_special_tokens": {"image_token": "<n>", "eoi_token": "<x>"}},
        {"tokenizer_class": "TokenizersBackend", "added_tokens_decoder": {"9000": {"content": "<n>", "lstrip": True}}},
    ],
    ids=range(7),
)
def test_the_settings_add_tokens_and_frame_a_text_as_in_transformers(tmp_path, llama_like, settings):
    """The files are as version 4 wrote them, and then as version 5 saves them again."""
    llama_like.save(str(tmp_path / "tokenizer.json"))
    configure(tmp_path, **settings)
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    assert_same_as_transformers(tmp_path, oracle)
    oracle.save_pretrained(tmp_path)
    assert_same_as_transformers(tmp_path, AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("eos", [False, True])
def test_version_5_keeps_the_framing_in_the_post_processor_alone(tmp_path, llama_like, bos, eos):
    llama_like.save(str(tmp_path / "tokenizer.json"))
    configure(tmp_path, tokenizer_class="LlamaTokenizer")
    oracle = AutoTokenizer.from_pretrained(tmp_path)
    oracle.add_bos_token, oracle.add_eos_token = bos, eos
    oracle.save_pretrained(tmp_path)
    assert_same_as_transformers(tmp_path, AutoTokenizer.from_pretrained(tmp_path))
    facts = about(tmp_path)
    assert (len(facts["leading"]), len(facts["trailing"]), facts["add_bos_token"]) == (bos, eos, bos)


def test_tokenizer_json_wins_over_the_pipeline_of_its_class(tmp_path, small):
    """As SmolLM2 has it. GPT-2's class in transformers leaves the Digits out."""
    tokenizer = Tokenizer.from_str(small)
    tokenizer.pre_tokenizer = pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)])
    configure(tmp_path, tokenizer_class="GPT2Tokenizer")
    check(tmp_path, tokenizer, ["12345", " 12345 and 07"])


@pytest.mark.parametrize("in_files", [False, True])
def test_every_chat_template_is_found_by_its_name(tmp_path, llama_like, in_files):
    llama_like.save(str(tmp_path / "tokenizer.json"))
    listed = [{"name": name, "template": f"the {name}"} for name in ("default", "tool_use")]
    configure(tmp_path, tokenizer_class="PreTrainedTokenizerFast", chat_template=listed)
    if in_files:
        (tmp_path / "additional_chat_templates").mkdir()
        for name in ("chat_template.jinja", "additional_chat_templates/rag.jinja"):
            (tmp_path / name).write_text(f"from {name}")
    assert about(tmp_path)["chat_templates"] == AutoTokenizer.from_pretrained(tmp_path).chat_template


def test_a_byte_order_mark_is_no_part_of_a_template(tmp_path, llama_like):
    llama_like.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text("{{ x }}", encoding="utf-8-sig")
    assert about(tmp_path)["chat_templates"] == {"default": "{{ x }}"}


@pytest.mark.parametrize("key", ["split_special_tokens", "sanitize_control_tokens"])
def test_a_setting_that_makes_text_of_special_tokens_is_refused(tmp_path, llama_like, key):
    llama_like.save(str(tmp_path / "tokenizer.json"))
    configure(tmp_path, **{key: True})
    done = subprocess.run([ENCODE, tmp_path], input="", capture_output=True, text=True, check=False)
    assert done.returncode == 2 and key in done.stderr


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"add_prefix_space": True, "add_bos_token": True},
        {"tokenizer_class": "Qwen2Tokenizer"},
        {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True},
    ],
    ids=str,
)
def test_vocab_and_merges_alone_are_read_by_the_rules_of_their_class(tmp_path, gpt2, settings):
    for name in ("vocab.json", "merges.txt", "config.json"):
        shutil.copy(gpt2[0] / name, tmp_path)
    configure(tmp_path, **settings)
    assert_same_as_transformers(tmp_path, AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("name", ["gpt2", "phi3"])
def test_new_tokens_get_the_ids_of_transformers_which_loads_what_is_saved(request, tmp_path, name):
    folder = request.getfixturevalue(name)[0]
    added = ["[y]", "ab", "中文"], ["<x>", "<|endoftext|>", "<x>>"]
    load_like_ours = (
        AutoTokenizer if name == "gpt2" else PreTrainedTokenizerFast
    ).from_pretrained  # Llama's class departs.
    oracle = load_like_ours(folder)
    oracle.add_tokens(added[0])
    oracle.add_tokens(added[1], special_tokens=True)
    assert_same_as_transformers(folder, oracle, *added)

    about(folder, *added, save=str(tmp_path))
    for settings in folder.glob("*config.json"):
        shutil.copy(settings, tmp_path)
    assert_same_ids(tmp_path, oracle.backend_tokenizer, random_texts(1000))
    assert_same_as_transformers(tmp_path, load_like_ours(tmp_path))
