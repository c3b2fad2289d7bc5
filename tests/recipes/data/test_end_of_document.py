"""`data.end_of_document`."""

import numpy as np
import pytest
import tokenizers

from moe_layers.options import ConfigError
from moe_recipes.data import samples
from moe_recipes.data.corpus import Corpus
from moe_recipes.data.tokenizers import end_of_document
from moe_recipes.data.vocabulary import Vocabulary
from moe_recipes.recipe.loading import load
from support.commands import command

WORDS = {"a": 0, "b": 1, "<|endoftext|>": 2, "<|sep|>": 3, "\n": 4}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n')
    for name, left_out in (("words.json", ""), ("endless.json", "<|endoftext|>")):
        words = {word: at for word, at in WORDS.items() if word != left_out}
        tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "a")).save(name)


def recipe(*settings):
    return load("fairseq_lm_tiny", [f"data.{setting}" for setting in settings])


@pytest.mark.parametrize(
    ("tokenizer", "stated", "tokens"),
    [
        ("bytes", "null", [97, 0, 98]),
        ("bytes", "10", [97, 10, 98]),
        ("bytes", "|", [97, 124, 98]),
        ("bytes", "none", [97, 98]),
        ("words.json", "null", [0, 2, 1]),
        ("words.json", "<|sep|>", [0, 3, 1]),
        ("endless.json", "4", [0, 4, 1]),
    ],
)
def test_the_stated_token_lies_between_documents(tokenizer, stated, tokens):
    own = recipe("valid=a.jsonl", f"tokenizer={tokenizer}", f"end_of_document={stated}")
    assert np.concatenate([*Corpus(own).valid()]).tolist() == tokens
    assert stated == "none" or end_of_document(own) == tokens[1]


@pytest.mark.parametrize(("stated", "number"), [("null", 2), ("<s>", 1), ("<0x0A>", 13)])
def test_the_end_is_known_before_a_tokenizer_is_trained(tmp_path, stated, number):
    own = recipe("text=text", "train_tokenizer=400", f"end_of_document={stated}")
    assert end_of_document(own) == number
    (tmp_path / "text").write_text(samples.text()[:5000])
    assert Corpus(own).tokenizer.between_documents == [number]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("end_of_document=256", "from 0 to 255"),
        ("end_of_document=-1", "out of range"),
        ("end_of_document=</s>", "not one token"),
        ("tokenizer=words.json end_of_document=<|endoftxt|>", r"did you mean <\|endoftext\|>"),
        ("tokenizer=endless.json", "set data.end_of_document"),
        ("train_tokenizer=400 end_of_document=the", "use </s>"),
        ("binarized=x", "set data.end_of_document"),
        ("binarized=x end_of_document=</s>", "give its number"),
    ],
)
def test_what_is_no_single_token_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        end_of_document(recipe(*settings.split()))


def test_binarised_data_has_the_stated_number_but_only_for_masks():
    settings = ("binarized=x", "end_of_document=100257")
    assert end_of_document(masked := recipe(*settings, "mask_documents=true")) == 100257
    assert not Corpus(masked).tokenizer.files
    with pytest.raises(ConfigError, match="has no effect"):
        Corpus(recipe(*settings))


def test_another_end_is_prepared_anew_and_ends_generation(tmp_path):
    for stated, end in (("null", 0), ("10", 10), ("null", 0)):
        words = ("data.text=a.jsonl", f"data.end_of_document={stated}", "out=run")
        command("prepare", "fairseq_lm_tiny", *words)
        assert np.fromfile("run/data/train.bin", np.uint16)[1] == end + 4
        assert Vocabulary(tmp_path / "run/data", None, 256).end == [end]


def test_masks_on_a_single_document_get_a_notice():
    for text, is_one in (("a.jsonl", False), ("words.json", True)):
        own = recipe(
            f"text={text}", "mask_documents=true", f"format={'text' if is_one else 'null'}"
        )
        assert any("masks nothing" in line for line in Corpus(own).sources()) == is_one
