"""`data.languages` and `data.train_tokenizer`: which text is read as which language."""

import json

import pytest

from moe_layers.options import ConfigError
from moe_recipes.data.languages import open_corpus
from moe_recipes.data.tokenizing.training import sample_lines
from moe_recipes.recipe.loading import load
from support.commands import command, refusal

TEXT = {
    "en": ["good day", "a, b", "thanks"],
    "de": ["grüß Gott", "ä, ö", "danke"],
    "zh": ["你好", "甲 乙", "谢谢"],
}
PAIRS = ["en-de", "de-en", "en-zh"]
TINY = "fairseq_multilingual_tiny"
BYTES = ["data.train_tokenizer=null", f"data.languages.pairs={','.join(PAIRS)}"]


def lines(*columns, joiner="\t"):
    return "".join(joiner.join(row) + "\n" for row in zip(*columns, strict=True))


def read(*overrides):
    corpus = open_corpus(load(TINY, [*BYTES, *overrides]))
    corpus.check_beginning()
    found = {}
    for _, source, target, pairs in corpus.parts():
        texts = [tuple(bytes(side).decode() for side in pair) for pair in pairs]
        found.setdefault(f"{source}-{target}", []).extend(texts)
    return found


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in TEXT.items():
        (tmp_path / f"all.{name}").write_text(lines(text))
    for folder, first, second in (("one", "de", "en"), ("two", "en", "zh")):
        (tmp_path / folder).mkdir()
        (tmp_path / f"{first}_{second}.tsv").write_text(lines(TEXT[first], TEXT[second]))
        for name in (first, second):
            (tmp_path / f"{folder}/{first}-{second}.{name}").write_text(lines(TEXT[name]))
    (tmp_path / "all.tsv").write_text(lines(*([name, *text] for name, text in TEXT.items())))
    rows = ({"translation": {name: TEXT[name][at] for name in TEXT}} for at in range(3))
    (tmp_path / "all.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    "keys",
    [
        "all.{language}",
        "*/{pair}.{language}",
        "['one/{pair}.{language}','two/{pair}.{language}']",
        "all.tsv",
        "all.jsonl data.text_key=translation.{language}",
        "{source}_{target}.tsv data.source_key=1 data.target_key=2",
    ],
)
def test_each_way_to_store_pairs_gives_the_same_sentences(keys):
    expected = {pair: [*zip(*map(TEXT.get, pair.split("-")), strict=True)] for pair in PAIRS}
    assert read(*f"data.languages.files={keys}".split()) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("files=one/{pair}.{language}", "en-zh: data.languages.files names no file.*en-zh.en"),
        ("files=['all.{language}','al.{language}']", "al.{language} names no file for any pair"),
        ("files=all.en", "all.en would be read as en and as de"),
        ("files=all.tsv data.source_key=1 data.target_key=2", "would be read as"),
        ("files=all.{language} data.languages.pairs=en-fr", "en-fr: data.languages.files=all.fr"),
        ("files=all.tsv data.languages.pairs=en-fr", "en-fr: .*'fr'"),
        ("files=all.{language} data.languages.valid=all.{language}", "nothing to train on"),
        ("files=null", "the sample text has no zh"),
        ("valid=all.{language}", "held out of no files"),
        ("pairs=en-de,en-de", "en-de is given twice"),
        ("pairs=en-pt-BR", "'en-pt-BR' is no pair"),
        ("pairs=../a-b", "is no pair"),
        ("pairs=en-en", "has one language"),
        ("pairs=null data.languages.temperature=5", "temperature would have no effect"),
        ("decoder_tag=false", "no way to choose among the 2 targets of en"),
        ("files=all.tsv data.source=all.en", "data.source cannot be used with"),
        ("files=all.tsv model.encoder_layers=0", "needs an encoder"),
        ("files=all.tsv train.micro_batch=8", "both given"),
        ("files=all.tsv train.max_tokens=8", "no room for a whole sequence"),
    ],
)
def test_a_mistake_is_refused_by_name(keys, message):
    with pytest.raises(ConfigError, match=message):
        read(*f"data.languages.{keys}".split())


def test_a_glob_that_pairs_unrelated_files_is_refused(tmp_path):
    for name in ("de", "zh"):
        (tmp_path / f"two/de-zh.{name}").write_text(lines(TEXT[name][::-1]))
    with pytest.raises(ConfigError, match=r"two/de-zh.de matches .* put \{pair\} into the path"):
        read("data.languages.files=*/*.{language}", "data.languages.pairs=en-de")


def test_a_pair_that_ends_early_is_named(tmp_path):
    (tmp_path / "all.zh").write_text(lines(TEXT["zh"][:2]))
    with pytest.raises(ConfigError, match=r"en-zh: data.languages.files=all.zh: it ends before"):
        read("data.languages.files=all.{language}")


@pytest.mark.parametrize(
    ("words", "key"),
    [
        ("megatron_gpt_tiny train.micro_batch=null train.max_tokens=512", "train.max_tokens=512"),
        ("fairseq_translation_tiny host=megatron train.eval_bleu=true", "train.eval_bleu=true"),
        (f"{TINY} host=megatron", "data.languages.pairs=en-de,de-en,"),
    ],
)
def test_megatron_refuses_these_keys(words, key):
    said = refusal("train", *words.split())
    assert key in said and "is not supported by host=megatron" in said


def test_a_trained_tokenizer_repeats_and_loses_nothing():
    def trained(*more):
        files = ["data.languages.files=all.{language}", "data.train_tokenizer=300"]
        return open_corpus(load(TINY, [*BYTES, *files, *more])).tokenizer

    tokenizer, text = trained(), " grüß  你好\n① unseen ☃"
    assert tokenizer.files == trained().files
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert len(tokenizer.encode("谢谢")) <= 3 < len(tokenizer.encode("☃☃"))
    with pytest.raises(ConfigError, match=r"train_tokenizer and data.tokenizer are both given"):
        trained("data.tokenizer=bytes")


def test_too_few_pieces_for_the_alphabet_are_refused(tmp_path):
    (tmp_path / "text").write_text("\n".join(map(chr, range(0x4E00, 0x4F00))))
    recipe = load("megatron_gpt_tiny", ["data.text=text", "data.train_tokenizer=300"])
    with pytest.raises(ConfigError, match=r"train_tokenizer=300 is too small.*more than 5\d\d"):
        _ = open_corpus(recipe).tokenizer


def test_a_small_language_has_an_equal_share_of_the_tokenizers_sample():
    texts = [("big", f"big {at}") for at in range(5000)] + [
        ("small", f"s {at}") for at in range(60)
    ]
    drawn = sample_lines(texts, most=100)
    assert sum(line.startswith("s ") for line in drawn) == len(drawn) / 2 == 50
    assert 1500 < sum(int(line[4:]) for line in drawn if line.startswith("big")) / 50 < 3500


def test_prepared_data_follows_the_files_and_is_kept(tmp_path, capsys):
    def prepare(*more):
        keys = ["data.languages.files=all.{language}", "data.train_tokenizer=300", "out=run"]
        command("prepare", TINY, *BYTES, *keys, *more)
        made = json.loads((tmp_path / "run/data/prepared-by-moe-layers").read_text())
        return made["fingerprint"], "training a SentencePiece" in capsys.readouterr().err

    first, trained = prepare()
    assert trained and prepare() == (first, False)
    (tmp_path / "all.zh").write_text(lines(TEXT["zh"][::-1]))
    assert prepare()[0] != first
