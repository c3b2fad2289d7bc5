"""`moe-layers check` on fairseq commands."""

import json
import re

import pytest

from moe_recipes import cli
from support.processes import ROOT

STOCK = "fairseq-train DATA --task language_modeling --optimizer adam --decoder-layers 2"
OURS = (
    f"{STOCK} --user-dir moe_fairseq --arch moe_transformer_lm --criterion moe_cross_entropy "
    "--moe-freq 2 --moe-expert-count 64"
)


@pytest.fixture
def verdict(tmp_path, capsys):
    def of(content):
        content = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "job.sh").write_bytes(content)
        status = cli.main(["check", str(tmp_path / "job.sh"), "--json"])
        (record,) = json.loads(capsys.readouterr().out)
        assert status == (0 if record["accepted"] else 2)
        return record["accepted"], record["refused"], "\n".join(record["notices"])

    return of


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_readmes_command_needs_no_change_however_it_is_saved(verdict, encoding):
    command = re.search("(fairseq-train .*?)```", (ROOT / "README.md").read_text(), re.S)
    command = re.findall("^fairseq-train .*?(?=```)", command.string, re.S | re.M)[0]
    found = verdict(command.replace("\n", "\r\n").encode(encoding))
    assert found == (True, [], "never run: our layer on a GPU: it is tested on CPUs")


def test_a_stock_command_is_told_what_to_change(verdict):
    accepted, _, text = verdict(
        "torchrun --nproc-per-node 8 $(which fairseq-train) DATA -a transformer_iwslt_de_en "
        "--criterion=label_smoothed_cross_entropy --label-smoothing 0.1 --optimizer adam"
    )
    assert accepted
    assert re.findall("change: (.*)", text) == [
        "add --user-dir moe_fairseq",
        "replace -a transformer_iwslt_de_en by -a moe_transformer_iwslt_de_en",
        "replace --criterion label_smoothed_cross_entropy by "
        "--criterion moe_label_smoothed_cross_entropy",
        "add --moe-freq and --moe-expert-count, which were taken as 1 and 8",
    ]


def test_a_branchs_command_is_told_to_keep_its_routing(verdict):
    accepted, _, text = verdict(
        f"{STOCK} --arch transformer_lm --criterion moe_cross_entropy --moe-freq 2 "
        "--moe-expert-count 8 --moe-batch-prioritized-routing --num-workers-valid 0"
    )
    assert accepted and "change: add --moe-preset fairseq" in text
    assert "note: --num-workers-valid has no effect here" in text


@pytest.mark.parametrize(
    "flags",
    [
        "roberta_base --task masked_lm --criterion masked_lm",
        "bart_base --task denoising",
        "s2t_transformer_s --task speech_to_text --criterion label_smoothed_cross_entropy",
        "wav2vec2 --task audio_pretraining --criterion wav2vec",
        "hubert --task hubert_pretraining --labels [] --criterion hubert",
        "wav2vec_ctc --task audio_finetuning --criterion ctc --w2v-path model.pt",
    ],
)
def test_each_twin_is_checked(verdict, flags):
    accepted, _, text = verdict(f"fairseq-train DATA --optimizer adam --arch {flags}")
    assert accepted, text
    assert f"by --arch moe_{flags.split()[0]}" in text


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--amp --moe-losses-global-batch 0.1", ""),
        ("--amp --moe-expert-parallel-size 8 --use-bmuf", "--use-bmuf --amp"),
        (
            "--scale-fc --quant-noise-pq 0.1 --ddp-backend fully_sharded --criterion cross_entropy",
            "--scale-fc --quant-noise-pq --criterion --ddp-backend",
        ),
        ("--moe-expert-parallel-size 7", "--moe-expert-parallel-size"),
        ("--moe-top-k 65", "--moe-top-k"),
        ("--arch lstm_lm", "--arch"),
        ("--moe-cmr --moe-fom 0 --num-workers-valid 0", "--moe-cmr"),
    ],
)
def test_every_refused_flag_is_named(verdict, flags, expected):
    assert verdict(f"{OURS} {flags}")[:2] == (not expected, expected.split())


@pytest.mark.parametrize(
    ("flags", "accepted", "said"),
    [
        ("--of-a-fork", True, "host: fairseq 0.12 does not know --of-a-fork"),
        ("--max-tokens $TOKENS", True, "not checked: ${TOKENS}"),
        ("--moe-expert-cuont 4", False, "did you mean --moe-expert-count?"),
        ("--max-tokens many", False, "--max-tokens: invalid int value"),
    ],
)
def test_the_parsers_objections_are_not_our_refusals(verdict, flags, accepted, said):
    found = verdict(f"{OURS} {flags}")
    assert found[:2] == (accepted, [])
    assert said in found[2]


def test_nothing_of_the_command_is_run(verdict, tmp_path):
    made, code = tmp_path / "made", f"open({str(tmp_path / 'made')!r},'w')"
    (folder := tmp_path / "own_plugin").mkdir()
    (folder / "__init__.py").write_text(code)
    assert "was not imported" in verdict(f"{OURS} --user-dir {folder}")[2]
    for flag in ("--lr", "--update-freq", "--adam-betas", "--adaptive-softmax-cutoff"):
        assert not verdict(f'{OURS} {flag} "{code}"')[0] or flag == "--adam-betas"
    assert not made.exists()
