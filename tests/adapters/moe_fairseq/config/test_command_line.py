"""The flags of the `moe` and `nllb` branches, and architectures without a twin."""

import re

import pytest
from fairseq import options

from moe_fairseq.config import branch_flags
from support.fairseq_runs import DENSE_LM, LM, TRANSLATION, USER_DIR


def parse(flags, parser=options.get_training_parser, **how):
    return options.parse_args_and_arch(parser(), flags.split(), **how)


def words_of(table, value):
    names = [name for names in table for name in names.split()]
    return [name.replace("=", f" {value}") for name in names]


def test_plumbing_gets_a_notice_and_changes_nothing(caplog):
    given = words_of(branch_flags.IGNORED, 2)
    switched_off = [word for word in words_of(branch_flags.REFUSED, 0.0) if " " in word]
    expected = parse(f"DATA {TRANSLATION}")
    assert vars(parse(f"{' '.join(given + switched_off)} DATA {TRANSLATION}")) == vars(expected)
    noticed = re.findall(r"(--\S+) has no effect here", caplog.text)
    assert noticed == [word.split()[0] for word in given]


@pytest.mark.parametrize("parser", [options.get_generation_parser, options.get_eval_lm_parser])
def test_inference_takes_them_too(caplog, parser):
    assert parse("DATA --is-moe --path model.pt", parser).path == "model.pt"
    assert "--is-moe has no effect here" in caplog.text


def test_what_would_change_the_model_is_refused_by_name(capsys):
    parser = options.get_training_parser()
    options.parse_args_and_arch(parser, f"DATA {LM}".split())
    for word in words_of(branch_flags.REFUSED, 0.1):
        with pytest.raises(SystemExit):
            parser.parse_args(f"DATA {LM} {word}".split())
        assert f"error: {word.split()[0]} cannot be used: " in capsys.readouterr().err


def test_a_users_own_flag_keeps_its_meaning():
    def add(parser):
        if "--alibi" not in parser._option_string_actions:
            parser.add_argument("--alibi", action="store_true")

    assert parse(f"DATA {LM} --alibi", modify_parser=add).alibi


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arch moe_lightconv_lm_gbw", 'has no MoE twin.*register_moe_model."lightconv_lm"'),
        ("--arch moe_roberta_bse", "not registered.*or use moe_roberta_base"),
        ("--arch transformer_lm_gpt --moe-freq 2", "--moe-freq needs .* moe_transformer_lm_gpt"),
    ],
)
def test_an_architecture_without_our_layers_is_named(capsys, flags, message):
    with pytest.raises(SystemExit):
        parse(f"DATA {DENSE_LM} {flags}")
    assert re.search(message, capsys.readouterr().err.splitlines()[-1])


def test_the_docs_list_each_flag():
    page = (USER_DIR.parents[1] / "docs/migrating.md").read_text()
    flags = [word.split()[0] for word in words_of(branch_flags.IGNORED | branch_flags.REFUSED, 0)]
    assert [flag for flag in flags if f"`{flag}`" not in page] == []
