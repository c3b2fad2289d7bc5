"""The six stock executables, as a user runs them."""

import re

import pytest

from support.fairseq_runs import LM, TRANSLATION, USER_DIR, sentences
from support.processes import run, run_python


def number(pattern, output):
    return float(re.findall(pattern + r" ([\d.]+)", output)[-1])


@pytest.mark.cold
def test_preprocess_train_validate_and_generate_a_translation_model(tmp_path):
    lines = sentences(40, 0)
    (tmp_path / "text.src").write_text("\n".join(lines) + "\n")
    (tmp_path / "text.tgt").write_text("\n".join(line[::-1] for line in lines) + "\n")
    splits = [word for split in ("train", "valid", "test") for word in (f"--{split}pref", "text")]
    run("fairseq-preprocess", "-s", "src", "-t", "tgt", *splits, "--destdir", "bin", cwd=tmp_path)
    trained = run("fairseq-train", "bin", *TRANSLATION.split(), "--max-update", 5, cwd=tmp_path)
    common = ["bin", "--user-dir", USER_DIR, "--path", "checkpoints/checkpoint_last.pt", "--cpu"]
    common += ["--batch-size", 4, "--required-batch-size-multiple", 1, "--num-workers", 0]
    validated = run("fairseq-validate", "--task", "translation", *common, cwd=tmp_path)
    pattern = r"'valid' subset \| loss"
    assert number(pattern, validated.stdout) == pytest.approx(
        number(pattern, trained.stdout), abs=2e-3
    )
    generated = run("fairseq-generate", *common, "--beam", 2, "--max-len-b", 8, cwd=tmp_path)
    assert len(re.findall(r"^H-\d+", generated.stdout, re.MULTILINE)) == 40
    assert "BLEU4" in generated.stdout


@pytest.mark.cold
def test_hydra_train_and_eval_lm_a_language_model(data, tmp_path):
    (tmp_path / "lm.yaml").write_text(f"""
common: {{user_dir: {USER_DIR}, cpu: true, log_format: simple}}
task: {{_name: language_modeling, data: {data}, tokens_per_sample: 16}}
dataset: {{batch_size: 4, num_workers: 0}}
distributed_training: {{distributed_world_size: 1}}
checkpoint: {{save_dir: {tmp_path}/checkpoints}}
optimization: {{max_update: 3, lr: [0.001]}}
optimizer: {{_name: adam}}
lr_scheduler: {{_name: fixed}}
criterion: {{_name: moe_cross_entropy, moe_gate_loss_wt: 0.02}}
model:
  _name: moe_transformer_lm
  decoder_layers: 2
  decoder_embed_dim: 16
  decoder_ffn_embed_dim: 24
  moe_freq: 2
  moe_expert_count: 4
  moe_bias: false
""")
    trained = run(
        "fairseq-hydra-train", "--config-dir", tmp_path, "--config-name", "lm", cwd=tmp_path
    )
    assert "moe_gate_loss" in trained.stdout
    evaluated = run(
        "fairseq-eval-lm", data, "--user-dir", USER_DIR, "--gen-subset", "valid", "--cpu",
        "--path", tmp_path / "checkpoints/checkpoint_last.pt", "--tokens-per-sample", 16,
    )  # fmt: skip
    expected = number(r"'valid' subset .*\| inner_loss", trained.stdout)
    assert number(r"Loss \(base 2\):", evaluated.stdout) == pytest.approx(expected, abs=2e-3)


@pytest.mark.slow
def test_the_plugin_trains_without_the_recipe_package(data, tmp_path):
    code = """
import sys
sys.modules["moe_recipes"] = None  # importing it now fails
from fairseq_cli.train import cli_main
cli_main()
"""
    flags = f"{LM} --max-update 1 --moe-metrics-file metrics --moe-stop-file stop"
    assert "done training" in run_python(code, data, *flags.split(), cwd=tmp_path, warm=True).stdout
