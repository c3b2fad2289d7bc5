"""What the host would refuse, `--dry-run` refuses."""

import shlex

import pytest

from support import translation_cases
from support.commands import command, prepared_command, refusal

MISTAKES = {
    "host_args=--no-sav": "--no-sav",
    "host_args=--moe-cmr": "--moe-cmr cannot be used: there is no conditional",
    "parallel.expert=2 host_args=--amp": "--amp cannot be used when experts are split",
    "'host_args=--quant-noise-pq 0.1'": "--quant-noise-pq=0.1 cannot be used",
    "'host_args=--decoder-attention-heads 7'": "embed_dim must be divisible by num_heads",
    "'host_args=--moe-expert-parallel-size 2'": "expert=2",
    "'host_args=--total-num-update 0'": "AssertionError",
    "'host_args=--best-checkpoint-metric bleu'": "bleu",
}


@pytest.fixture
def quick_config():
    with translation_cases.QUICK_CONFIG:
        yield


@pytest.mark.usefixtures("quick_config")
@pytest.mark.parametrize("keys", MISTAKES)
def test_a_dry_run_refuses_and_prints_no_command(tmp_path, capsys, keys):
    words = ["fairseq_lm_tiny", *shlex.split(keys), f"out={tmp_path}/run"]
    said = refusal("train", *words, "--dry-run")
    assert "fairseq would refuse this run" in said and MISTAKES[keys] in said
    assert not capsys.readouterr().out and not list(tmp_path.iterdir())


@pytest.mark.usefixtures("quick_config")
def test_a_score_that_validation_lacks_is_refused(tmp_path):
    keys = ["host_args=--moe-fom 0 --best-checkpoint-metric chrf", f"out={tmp_path}/run"]
    said = refusal("train", "fairseq_multilingual_tiny", *keys, "--dry-run")
    assert "chrf is not logged in validation: use one of loss, bleu, bleu_en-de" in said


def test_the_host_does_refuse_it(tmp_path):
    words = ["fairseq_lm_tiny", "host_args=--total-num-update 0", f"out={tmp_path}"]
    with pytest.raises(AssertionError):
        translation_cases.train(prepared_command(*words))


def test_the_large_multilingual_recipe_passes():
    printed = command("train", "fairseq_multilingual_54b", "--dry-run")
    assert "--langs deu_Latn,eng_Latn,swh_Latn,zho_Hans " in printed
    assert "--max-tokens 4096 " in printed and "--batch-size" not in printed
