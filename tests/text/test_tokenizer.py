"""The tokenizer against the tokenizers library and tiktoken."""

import base64
import functools
import itertools
import json
import random
import shutil
import string
import unicodedata
from collections import Counter

import pytest
import tiktoken
from support import BUILD, run, tool
from tokenizers import AddedToken, Regex, Tokenizer, decoders, implementations, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

TOOL = tool("text/tool_tokenizer")

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"
SIGNS = r" ?[^\s\p{L}\p{N}]+"


def cased(suffix, limit=""):
    upper, lower = f"[{UPPER}{limit}]", f"[{LOWER}{limit}]"
    return f"{LEAD}{upper}*{lower}+{suffix}|{LEAD}{upper}+{lower}*{suffix}"


LLAMA3 = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{SPACES}"
QWEN2 = LLAMA3.replace("{1,3}", "")
QWEN35 = rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
O200K = cased(CONTRACTION + "?") + rf"|\p{{N}}{{1,3}}|{SIGNS}[\r\n/]*|{SPACES}"
TEKKEN = cased("") + rf"|\p{{N}}|{SIGNS}[\r\n/]*|{SPACES}"
KIMI = (
    r"[\p{Han}]+|" + cased(CONTRACTION + "?", r"&&[^\p{Han}]") + rf"|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{SPACES}"
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
    + r" ?[\p{P}\p{S}]+[\r\n]*|"
    + SPACES,
]

SPECIALS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<｜end▁of▁sentence｜>"]
SAMPLES = """
    the The THE quick camelCase HTTPServer don't I'LL we'Re it'ſ ǅungla İstanbul Straße ΟΔΟΣ café
    cafe\u0301 a\u0307\u0323 \u212b ﬁ Привет مرحبا שָׁלוֹם हिन्दी ภาษาไทย 中文，汉字。 々〆〇、
    ひらがな・カタカナー 한국어 \u1112\u1161\u11ab 가\u11a7 𠀀𠀁 🙂 👩\u200d👩\u200d👧 🇳🇿
    ▁ ▁▁a Ġ <0x41> � 0 12 1234567 3.14 ٣٤٥ ²½Ⅷ ... a/b// x_y -> {"k":[1]} \\n C++ </ <|im_ <s
"""
PHRASES = SAMPLES.split() + SPECIALS
GAPS = ["", "", " ", " ", " ", "  ", "    ", "\n", "\n\n", "\r\n", " \n ", "\t"]
ODD_GAPS = "\0\x0b\x0c\x1c\x7f\x85\xa0\xad\u1680\u180e\u2003\u200b\u2028\u2029\u3000\ufeff"


@functools.cache
def characters():
    """Those of Unicode 3.2 whose category has stayed, so that every library here agrees about them."""
    every = (chr(code) for code in range(0x20100))
    old = unicodedata.ucd_3_2_0.category
    return [c for c in every if old(c) not in ("Cn", "Cs", "Co") and old(c) == unicodedata.category(c)]


def corpus(seed, count, phrases=PHRASES):
    rng = random.Random(seed)
    known = characters()

    def word():
        kind = rng.random()
        if kind < 0.7:
            return rng.choice(phrases) * rng.choice([1, 1, 1, 1, 2, 7])
        if kind < 0.77:
            return rng.choice(ODD_GAPS)
        start = rng.randrange(rng.choice([200, 2000, 10000, len(known) - 40]))
        return "".join(rng.choices(known[start : start + 40], k=rng.randint(1, 6)))

    return [
        "".join(rng.choice([*GAPS, word()]) + word() for _ in range(i % 17)) + rng.choice(GAPS)
        for i in range(count)
    ]


def ask(folder, requests):
    return json.loads(run(TOOL, folder, stdin=json.dumps(requests)).stdout)


def encode(folder, texts, special=False):
    return ask(folder, [{"encode": text, "special": special} for text in texts])


def decode(folder, sequences):
    """The tool fails if any one token's text is not whole characters."""
    return ["".join(pieces) for pieces in ask(folder, [{"decode": ids} for ids in sequences])]


def compare(folder, texts):
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for special in (False, True):
        ours = encode(folder, texts, special)
        for text, ids in zip(texts, ours, strict=True):
            assert ids == reference.encode(text, add_special_tokens=special).ids, ascii(text[:500])
    for ids, text in zip(ours, decode(folder, ours), strict=True):
        assert text == reference.decode(ids, skip_special_tokens=False), ids[:100]


def save(folder, description):
    text = json.dumps(description) if isinstance(description, dict) else description.to_str(pretty=True)
    (folder / "tokenizer.json").write_text(text, encoding="utf-8")
    return folder


def train(tokenizer, **options):
    trainer = trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options)
    tokenizer.train_from_iterator(corpus(1, 400) + ["a" * 64, " " * 64] * 20, trainer)
    return tokenizer


def byte_level(splitter, normalizer=None, bos=False, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    tokenizer.decoder = decoders.ByteLevel()
    train(tokenizer, initial_alphabet=pre.ByteLevel.alphabet())
    tokenizer.add_special_tokens(SPECIALS)
    template = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), *[template] * bos])
    return tokenizer


def splits(*regexes):
    steps = [pre.Split(Regex(regex), "isolated") for regex in regexes]
    return pre.Sequence([*steps, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


def sentencepiece(splitter=None, normalizer=None, decoder=None, byte_count=256, **options):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", **options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoder or decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    # The trainer's own limit breaks ties between characters differently in each run.
    common = [letter for letter, _ in Counter("".join(corpus(1, 400))).most_common(200)]
    alphabet = sorted({*common, *string.ascii_letters, "▁"})
    fallback = [f"<0x{b:02X}>" for b in range(byte_count)]
    train(
        tokenizer, initial_alphabet=alphabet, limit_alphabet=len(alphabet), special_tokens=SPECIALS + fallback
    )
    description = json.loads(tokenizer.to_str())
    del description["added_tokens"][len(SPECIALS) :]  # the bytes are ordinary tokens
    return Tokenizer.from_str(json.dumps(description))


FALLBACK = {"byte_fallback": True, "fuse_unk": True}
FAMILIES = {
    "gpt2": lambda: byte_level(pre.ByteLevel(add_prefix_space=False)),
    "prefix_space": lambda: byte_level(
        pre.Sequence([pre.Digits(False), pre.ByteLevel(add_prefix_space=True)])
    ),
    "smollm2": lambda: byte_level(pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)])),
    "llama3": lambda: byte_level(splits(LLAMA3), bos=True, ignore_merges=True),
    "qwen2": lambda: byte_level(splits(QWEN2), norm.NFC()),
    "qwen3_5": lambda: byte_level(splits(QWEN35), norm.NFC()),
    "o200k": lambda: byte_level(splits(O200K), bos=True, ignore_merges=True),
    "tekken": lambda: byte_level(splits(TEKKEN), bos=True, ignore_merges=True),
    "deepseek": lambda: byte_level(splits(*DEEPSEEK), norm.Sequence([])),
    "kimi": lambda: byte_level(splits(KIMI), ignore_merges=True),
    "llama2": lambda: sentencepiece(
        None, norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]), **FALLBACK
    ),
    "mistral": lambda: sentencepiece(pre.Metaspace(prepend_scheme="first", split=False), **FALLBACK),
    "gemma": lambda: sentencepiece(
        pre.Split(" ", "merged_with_previous"), norm.Replace(" ", "▁"), **FALLBACK
    ),
    "few_bytes": lambda: sentencepiece(pre.Metaspace(), byte_count=0xE0, **FALLBACK),
    "fused_unknown": lambda: sentencepiece(pre.Metaspace(), norm.NFKC(), decoders.Metaspace(), fuse_unk=True),
    "unknown": lambda: sentencepiece(
        pre.Metaspace(prepend_scheme="never"), None, decoders.Metaspace(prepend_scheme="never")
    ),
}


@functools.cache
def trained(name):
    return FAMILIES[name]().to_str()


def family(name):
    return Tokenizer.from_str(trained(name))


@pytest.fixture
def description():
    return json.loads(trained("llama3"))


@pytest.mark.parametrize("name", FAMILIES)
def test_families(tmp_path, name):
    compare(save(tmp_path, family(name)), corpus(2, 500))


def test_real_smollm2(real_model):
    compare(real_model, corpus(3, 1000))
    facts, start = ask(real_model, [{}, {"find": "<|im_start|>"}])
    assert (facts["size"], facts["end"], start) == (49152, 2, 1)


def test_real_gpt2(tmp_path):
    from huggingface_hub import hf_hub_download

    try:
        shutil.copy(hf_hub_download("openai-community/gpt2", "tokenizer.json"), tmp_path)
    except Exception as error:
        pytest.skip(f"needs openai-community/gpt2 from the model hub: {error}")
    compare(tmp_path, corpus(4, 1000, [*PHRASES, "<|endoftext|>"]))


def word_teller(words):
    """A tokenizer with each of `words` as one token, so that its ids show every cut."""
    vocabulary = {word: i for i, word in enumerate(sorted({"?", *words}))}
    return Tokenizer(models.BPE(vocabulary, [], unk_token="?", ignore_merges=True))


def compare_cuts(folder, splitter, texts):
    tokenizer = word_teller(word for text in texts for word, _ in splitter.pre_tokenize_str(text))
    tokenizer.pre_tokenizer = splitter
    compare(save(folder, tokenizer), texts)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
)
def test_split_behaviors(tmp_path, behavior, invert):
    texts = ["".join(letters) for size in range(6) for letters in itertools.product("a.é", repeat=size)]
    for pattern in [".", "aa", Regex("a+|é"), Regex("a*"), Regex("(?=é)"), Regex("^|$")]:
        compare_cuts(tmp_path, pre.Split(pattern, behavior, invert), texts)


@pytest.mark.parametrize(
    "regex",
    [
        *[LLAMA3, QWEN35, O200K, TEKKEN, KIMI, *DEEPSEEK],
        *[
            r"\w+|[^\w\s]+",
            r"\W+",
            r"\d+|[\S]",
            r"^.|\s+$",
            r"\p{Katakana}+|\P{Han}",
            r"\p{^Han}+",
            r"\v|\x{4e2d}+",
            r"\d+\b|\b\p{L}",
            r"\B.\B",
            r"\h{,2}\H|(?m:.{3})",
        ],
    ],
    ids=lambda regex: ascii(regex[:20]),
)
def test_regexes_cut_as_in_oniguruma(tmp_path, regex):
    compare_cuts(tmp_path, pre.Split(Regex(regex), "isolated"), corpus(5, 300))


SPLITTERS = {
    "Whitespace": pre.Whitespace(),
    "WhitespaceSplit": pre.WhitespaceSplit(),
    "BertPreTokenizer": pre.BertPreTokenizer(),
    "Punctuation": pre.Punctuation(),
    "contiguous Punctuation": pre.Punctuation("contiguous"),
    "CharDelimiterSplit": pre.CharDelimiterSplit("."),
    "FixedLength": pre.FixedLength(),
    "UnicodeScripts": pre.UnicodeScripts(),
}


@pytest.mark.parametrize("name", SPLITTERS)
def test_other_pre_tokenizers(tmp_path, name):
    compare_cuts(tmp_path, SPLITTERS[name], [*corpus(5, 300), string.printable])


def added(content, **flags):
    usual = dict.fromkeys(["lstrip", "normalized", "rstrip", "single_word", "special"], False)
    return usual | {"content": content} | flags


LISTS = {
    "decoder": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {
                "9001": added("<b>", lstrip=True),
                "9000": added("<a>", special=True),
                "3": added("<s>", rstrip=True, special=True),
            }
        }
    },
    "named": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {},
            "pad_token": "<a>",
            "eos_token": "<b>",
            "image_token": "<c>",
            "additional_special_tokens": ["<d>", "the"],
        }
    },
    "older": {
        "added_tokens.json": {"<b>": 9001, "<a>": 9000},
        "special_tokens_map.json": {"eos_token": "<c>", "additional_special_tokens": ["<d>"]},
    },
}


@pytest.mark.parametrize("name", LISTS)
def test_tokens_that_only_other_files_list(tmp_path, name):
    from transformers import PreTrainedTokenizerFast

    PreTrainedTokenizerFast(tokenizer_object=family("qwen2")).save_pretrained(tmp_path)
    for file, members in LISTS[name].items():
        path = tmp_path / file
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | members))
    reference = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    texts = corpus(15, 200, ["<a>", "<b>", "<c>", "<d>", "<s>", "the", "other"])
    assert len(reference.encode("<a>")) == 1
    assert encode(tmp_path, texts) == [reference.encode(text) for text in texts]


NORMALIZERS = {
    "NFC": norm.NFC(),
    "NFD": norm.NFD(),
    "NFKC": norm.NFKC(),
    "NFKD": norm.NFKD(),
    "Lowercase": norm.Lowercase(),
    "Strip": norm.Strip(),
    "Strip right": norm.Strip(left=False),
    "Replace": norm.Replace(Regex(" {2,}|\n"), "_"),
    "Remove": norm.Replace(" ", ""),
}


@pytest.mark.parametrize("name", NORMALIZERS)
def test_normalizers(tmp_path, name):
    tokenizer = family("mistral")  # whose Metaspace also shows whether the text still has its start
    tokenizer.normalizer = NORMALIZERS[name]
    compare(save(tmp_path, tokenizer), corpus(6, 300))


@pytest.mark.parametrize("name", ["NFC", "NFKD", "Lowercase"])
def test_every_character_normalizes_alike(tmp_path, name):
    known = [chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    if name == "Lowercase":
        text = "".join(characters())
    else:
        changing = [c for c in known if unicodedata.combining(c) or unicodedata.decomposition(c)]
        text = "".join(known) + "".join(
            f"a\u0345{c}\u0334 {unicodedata.normalize('NFD', c)}" for c in changing
        )
    tokenizer = family("gpt2")
    tokenizer.normalizer = NORMALIZERS[name]
    (ours,) = decode(tmp_path, encode(save(tmp_path, tokenizer), [text]))
    assert ours.split(" ") == NORMALIZERS[name].normalize_str(text).split(" ")


@pytest.mark.parametrize("name", ["qwen2", "llama2", "mistral"])
@pytest.mark.parametrize("seed", range(5))
def test_added_tokens_with_every_flag(tmp_path, name, seed):
    rng = random.Random(seed)
    contents = ["<x>", "<x>y", "<x", "x>", "ab", "the", "cafe\u0301", "中", "a b", "é"]
    tokenizer = family(name)
    for content in contents:
        flags = ["single_word", "lstrip", "rstrip", "normalized", "special"]
        tokenizer.add_tokens([AddedToken(content, **{flag: rng.random() < 0.5 for flag in flags})])
    tokenizer.add_tokens([AddedToken("\n\n", normalized=False, rstrip=seed % 2 == 1)])
    compare(save(tmp_path, tokenizer), corpus(seed, 200, [*contents, "café", "_", "1", "Ⓐ", "²", "<s>"]))


def test_ignore_merges_takes_words_that_no_merge_makes(tmp_path, description):
    del description["model"]["merges"][100:]
    results = []
    for ignore in (True, False):
        description["model"]["ignore_merges"] = ignore
        compare(save(tmp_path, description), corpus(7, 100))
        results.append(encode(tmp_path, corpus(7, 100)))
    assert results[0] != results[1]


def test_merges_in_any_order_and_repeated(tmp_path, description):
    merges = description["model"]["merges"]
    merges += merges[:50]
    random.Random(8).shuffle(merges)
    compare(save(tmp_path, description), corpus(8, 300))


@pytest.mark.parametrize("options", [{}, {"lowercase": False}, {"strip_accents": False, "clean_text": False}])
def test_wordpiece(tmp_path, options):
    tokenizer = implementations.BertWordPieceTokenizer(**options)
    tokenizer.train_from_iterator(corpus(11, 600), vocab_size=900, limit_alphabet=300, show_progress=False)
    texts = [*corpus(12, 400), "a" * 100, "a" * 101, "Isn't it, 'Ça' ? [MASK]\x00\x85\ufffd\u200b"]
    compare(save(tmp_path, Tokenizer.from_str(tokenizer.to_str())), texts)


def test_other_post_processors(tmp_path):
    tokenizer = family("gpt2")
    for kind in (processors.RobertaProcessing, processors.BertProcessing):
        tokenizer.post_processor = kind(("</s>", 5), ("<s>", 7))
        compare(save(tmp_path, tokenizer), corpus(9, 20))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tmp_path, description, encoding):
    texts = corpus(10, 100)
    description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"]]
    text = json.dumps(description, indent=1, sort_keys=True, ensure_ascii=encoding == "utf-8")
    (tmp_path / "tokenizer.json").write_text(text, encoding=encoding, newline="\r\n")
    assert encode(tmp_path, texts, True) == [done.ids for done in family("llama3").encode_batch(texts)]


def test_any_ids_stream_as_whole_characters(tmp_path):
    tokenizer, rng = family("gpt2"), random.Random(11)
    ids = [*range(-1, 256)] * 10 + [*range(tokenizer.get_vocab_size() + 50)]
    sequences = [rng.choices(ids, k=rng.randrange(30)) for _ in range(3000)]
    expected = [tokenizer.decode([i for i in ids if i >= 0], skip_special_tokens=False) for ids in sequences]
    assert decode(save(tmp_path, tokenizer), sequences) == expected


def test_fallback_bytes_wait_only_for_their_own_character(tmp_path):
    tokenizer = family("llama2")
    ids = [tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in " é🙂".encode() + b"\xe4\xb8 \xff\xf0"]
    (pieces,) = ask(save(tmp_path, tokenizer), [{"decode": ids}])
    assert pieces == ["", "", "é", "", "", "", "🙂", "", "", "�� ", "�", "", "�"]


@pytest.mark.parametrize("name", ["gpt2", "qwen3_5", "o200k", "deepseek", "kimi", "llama2"])
def test_long_runs(tmp_path, name):
    """Work that grew with the square of these would outlast the tool's deadline many times over."""
    units = ["a", "A", " ", "\n", "1", "中", "\u0301\u0323", "<|im_"]
    compare(save(tmp_path, family(name)), [unit * 2000 + "x" for unit in units])
    texts = [unit * (1_000_000 if unit in "a " else 100_000) + "x" for unit in units]
    lengths = ask(tmp_path, [{"encode": text, "measure": True} for text in texts])
    assert lengths == [len(text.encode()) for text in texts]


def test_a_large_file_loads_in_little_memory(tmp_path, description):
    letters = "ĠabcdefghijklmnopqrstuvwxyzÐ"
    words = ("".join(word) for size in range(1, 5) for word in itertools.product(letters, repeat=size))
    vocabulary = {word: i for i, word in enumerate(itertools.islice(words, 250_000))}
    merges = [[word[:cut], word[cut:]] for word in vocabulary for cut in range(1, min(len(word), 3))]
    description["model"].update(vocab=vocabulary, merges=merges)
    description["post_processor"] = None
    (tmp_path / "tokenizer.json").write_text(json.dumps(description, ensure_ascii=False, indent=2), "utf-8")
    (facts,) = ask(tmp_path, [{}])
    assert facts["size"] == 250_000 + len(SPECIALS)
    if "YOKE_SANITIZE:STRING=\n" in (BUILD / "CMakeCache.txt").read_text():
        assert facts["peak"] < 50e6


def test_names_and_the_end_token(tmp_path):
    tokenizer = family("qwen2")
    names = ["Ġ", "</s>", "<s>", "no such token"]
    facts, *ids = ask(save(tmp_path, tokenizer), [{}, *({"find": name} for name in names)])
    assert ids == [*map(tokenizer.token_to_id, names[:-1]), -1]
    assert (facts["size"], facts["end"]) == (tokenizer.get_vocab_size(), -1)
    (tmp_path / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    assert ask(tmp_path, [{}])[0]["end"] == ids[1]
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<s>"}')
    assert ask(tmp_path, [{}])[0]["end"] == ids[2]


def refusal(folder, text="a"):
    return run(TOOL, folder, stdin=json.dumps([{"encode": text}]), status=1).stderr


def split_at(regex):
    return {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}


@pytest.mark.parametrize(
    "key, value, words",
    [
        ("model", None, 'no "model"'),
        ("model.type", "Unigram", "Unigram is not supported"),
        ("model.dropout", 0.1, "dropout"),
        ("model.end_of_word_suffix", "</w>", "end_of_word_suffix"),
        ("model.continuing_subword_prefix", "##", "continuing_subword_prefix"),
        ("model.vocab", {"a": 0, "b": 0}, "two tokens have the id 0"),
        ("model.vocab", {"a": 2**40}, "1099511627776 is not between"),
        ("model.vocab", {"a": -1}, "vocab, entry 1: expected a token id"),
        ("model.merges", [["a", "☃"]], '"☃" is not in the vocabulary'),
        ("model.merges", ["ab"], "not two tokens"),
        ("normalizer", {"type": "Precompiled"}, "normalizer: the type Precompiled"),
        ("normalizer", {"type": "Prepend", "prepend": "x" * 9999}, "times longer"),
        ("pre_tokenizer", {"type": "Other"}, "pre_tokenizer: the type Other"),
        ("pre_tokenizer", {**split_at("a"), "behavior": "Sideways"}, "Sideways"),
        ("pre_tokenizer", split_at("(a"), "the regex (a: missing closing parenthesis"),
        ("pre_tokenizer", split_at("[a-z&&b]"), "&& inside a class"),
        ("pre_tokenizer", split_at(r"\d{1,3}+"), "{n,m}+"),
        ("pre_tokenizer", {"type": "Sequence", "pretokenizers": [split_at("a")] * 33}, "more than 32"),
        ("post_processor", {"type": "Other"}, "post_processor: the type Other"),
        ("post_processor", {"type": "BertProcessing", "cls": ["x", 99999]}, "special token's id"),
        ("decoder", {"type": "CTC"}, "decoder: the type CTC"),
        ("added_tokens", [{"id": 3}], '"content" must be a string'),
    ],
)
def test_refusals(tmp_path, description, key, value, words):
    (description["model"] if "." in key else description)[key.split(".")[-1]] = value
    assert words in refusal(save(tmp_path, description))


def test_a_regex_that_backtracks_without_end_fails(tmp_path, description):
    description["pre_tokenizer"] = split_at("(a|aa)+$")
    assert "match limit" in refusal(save(tmp_path, description), "a" * 80 + "!")


def test_broken_files(tmp_path):
    assert "has no tokenizer.json" in refusal(tmp_path)
    (tmp_path / "tokenizer.model").touch()
    assert "tokenizer.model is not supported" in refusal(tmp_path)
    whole = trained("llama3").encode()
    for data, words in [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"", "cut off"),
        (whole[:300], "cut off"),
        (whole[: whole.rindex(b"[")], "cut off"),
        (whole + b"}", "not valid JSON"),
        (b"[]", "must hold a JSON object"),
    ]:
        (tmp_path / "tokenizer.json").write_bytes(data)
        assert words in refusal(tmp_path)


def test_damaged_files_never_crash(tmp_path):
    rng = random.Random(12)
    statuses = set()
    for name in ["llama3", "llama2"] * 75:
        data = bytearray(trained(name).encode())
        at = rng.randrange(rng.choice([data.index(b'"vocab"'), len(data)]))
        data[at : at + rng.randrange(3)] = rng.choice(
            [b"", *(bytes([byte]) for byte in b'"\\{}[],: 9\0\xff')]
        )
        (tmp_path / "tokenizer.json").write_bytes(data)
        done = run(TOOL, tmp_path, stdin='[{"encode": "a 中<s>", "measure": true}]', status=None)
        assert done.returncode == 0 or done.stderr.startswith(str(tmp_path)), done.stderr
        assert "Sanitizer" not in done.stderr
        statuses.add(done.returncode)
    assert statuses == {0, 1}


def save_kimi(folder, seed=None):
    """Writes a tiktoken.model, with its ranks shuffled if given a seed, and returns tiktoken's reading."""
    visible = [byte for byte in range(256) if chr(byte) in pre.ByteLevel.alphabet()]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible} | {chr(256 + i): byte for i, byte in enumerate(hidden)}
    tokens = [bytes(map(byte_of.get, token)) for token in json.loads(trained("kimi"))["model"]["vocab"]]
    if seed is not None:
        random.Random(seed).shuffle(tokens)
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens)]
    (folder / "tiktoken.model").write_text("".join(lines), newline="\n" if seed is None else "\r\n")
    named = {len(tokens) + 2 * i: name for i, name in enumerate(SPECIALS)} | {len(tokens) + 255: "[PAD]"}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "eos_token": "</s>",
        "added_tokens_decoder": {i: {"content": name} for i, name in named.items()},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    specials = {named.get(i, f"<|reserved_token_{i}|>"): i for i in range(len(tokens), len(tokens) + 256)}
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding("kimi", pat_str=KIMI, mergeable_ranks=ranks, special_tokens=specials)


@pytest.mark.parametrize("seed", [None, 13])
def test_tiktoken(tmp_path, seed):
    reference = save_kimi(tmp_path, seed)
    texts = corpus(14, 1000, [*PHRASES, *sorted(reference.special_tokens_set)[:12]]) + [
        "a" * 5001,
        " " * 5001,
    ]
    ids = encode(tmp_path, texts, special=True)
    assert ids == [reference.encode(text, allowed_special="all") for text in texts]
    assert decode(tmp_path, ids) == texts
    (facts,) = ask(tmp_path, [{}])
    assert (facts["size"], facts["end"]) == (reference.n_vocab, reference.encode_single_token("</s>"))


def test_broken_tiktoken_files(tmp_path):
    save_kimi(tmp_path)
    path = tmp_path / "tiktoken.model"
    lines = path.read_text().splitlines(keepends=True)
    for kept, words in [
        (lines[:-1], "is it cut off?"),
        (lines[:100], "100 of the 256 bytes"),
        (lines[1:], "ranks have gaps"),
        ([lines[0], "!!!! 1\n"], "line 2: expected"),
    ]:
        path.write_text("".join(kept))
        assert words in refusal(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "QWenTokenizer"}')
    assert "QWenTokenizer" in refusal(tmp_path)
