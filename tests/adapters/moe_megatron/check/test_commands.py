"""`moe-layers check` on Megatron commands, and the same refusals at the start of a stock script."""

import re

import pytest

from support.megatron_flags import SPEC
from support.processes import ROOT

FLAGS = (
    "--num-layers 4 --hidden-size 64 --num-attention-heads 8 --seq-length 32 --bf16 --swiglu "
    "--max-position-embeddings 32 --micro-batch-size 1 --num-experts 8 --disable-bias-linear"
)
COMMAND = f"torchrun --nproc-per-node 8 pretrain_gpt.py {FLAGS}"
GRAPHS = "--cuda-graph-impl transformer_engine --cuda-graph-modules"
WRONG = "--use-torch-fsdp2 --moe-paged-stash --moe-router-load-balancing-type sinkhorn"


@pytest.fixture(scope="module")
def worker(newest):
    return newest.ranks(1).of("support.check_cases")


@pytest.fixture
def verdict(worker, tmp_path):
    def of(text, **options):
        ((record,),) = worker.verdicts(tmp_path, [text], **options)
        return record["accepted"], record["refused"], "\n".join(record["notices"])

    return of


def test_the_example_in_the_docs_is_true(worker, tmp_path):
    page = (ROOT / "docs/check.md").read_text()
    (tmp_path / "train.sh").write_text(re.search("```bash\n(.*?)```", page, re.S)[1])
    shown = re.search(r"```console\n\$ moe-layers check train.sh\n(.*?)```", page, re.S)[1]
    assert worker.printed(tmp_path, "train.sh") == [(2, shown)]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", f"change: add {SPEC}"),
        ("--fp8-format e4m3", "Megatron's layers keep fp8, and our MoE .* computes in bf16"),
        ("--fp4-format e2m1", "never run: --fp4-format"),
        (f"{GRAPHS} attn", "the graphs hold attn"),
        ("--moe-token-dispatcher-type flex --moe-permute-fusion", "DeepEP is neither used"),
        (
            "--moe-shared-expert-intermediate-size 8 --moe-shared-expert-overlap "
            "--moe-token-dispatcher-type alltoall",
            "runs the shared expert during its own all-to-all",
        ),
        ("--moe-router-force-load-balancing", "logits are random"),
        ("--tensor-model-parallel-size=4 --sequence-parallel --expert-model-parallel-size 8", ""),
        ("--spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec", "same stack"),
        ("--spec no_such_module spec", "--moe-base-spec no_such_module:spec"),
        ("--moe-backend cpp", "put -m moe_megatron before the script"),
        ("--save $OUT/x --lr $RATE", r"not checked: \$\{OUT\} \$\{RATE\}"),
    ],
)
def test_accepted(verdict, flags, said):
    accepted, refused, text = verdict(f"{COMMAND} {flags}", env={"WORLD_SIZE": "3", "RANK": "2"})
    assert (accepted, refused) == (True, [])
    assert re.search(said, text)
    assert "host:" not in text


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (WRONG, "--moe-paged-stash --moe-router-load-balancing-type --use-torch-fsdp2"),
        (f"{GRAPHS} attn moe_router", "--cuda-graph-impl --cuda-graph-modules"),
        ("--external-cuda-graph", "--external-cuda-graph"),
        ("--enable-cuda-graph --cuda-graph-scope attn", "--enable-cuda-graph --cuda-graph-scope"),
        ("--cuda-graph-impl full_iteration", "--cuda-graph-impl"),
        ("--tensor-model-parallel-size 2", "--tensor-model-parallel-size"),
        ("--cpu-offloading-num-layers 1", "--cpu-offloading-num-layers"),
        ("--wide-residual 2", "--wide-residual"),
        ("--tensor-parallel-num-weight-shards 2", "--tensor-parallel-num-weight-shards"),
        ("--transformer-impl inference_optimized", "--transformer-impl"),
        ("--moe-router-load-balancing-type quantile_balancing", "--moe-router-load-balancing-type"),
        ("--optimizer soap", "--optimizer"),
        ("--moe-use-upcycling --moe-latent-size 8 --save x", "--moe-use-upcycling"),
        ("--sparse-attention bigbird --qk-clip", "--qk-clip"),
        ("--transformer-impl local --context-parallel-size 2 --window-size 8,8", "--window-size"),
        ("--transformer-impl local --qk-clip", "--qk-clip"),
        (
            "--hybrid-layer-pattern '*E*E' --moe-experts-per-layer 8,8,8,8",
            "--moe-experts-per-layer",
        ),
        ("--hidden-size 65 --moe-router-dtype fp64", "--moe-router-dtype"),  # Megatron objects too
    ],
)
def test_refused(verdict, flags, expected):
    assert verdict(f"{COMMAND} {flags}")[:2] == (False, expected.split())


def test_our_variables_count(verdict):
    command = f"{COMMAND} --moe-router-score-function sigmoid"
    _, refused, text = verdict(f"export MOE_MEGATRON_ROUTING_SCORE=cosine\n{command}")
    assert refused == ["--moe-router-score-function"]
    assert "contradicts --moe-routing-score cosine" in text


@pytest.mark.parametrize(
    ("flags", "accepted", "said"),
    [
        ("--my-scripts-flag 3", True, "host: Megatron 0.21.0 does not know --my-scripts-flag."),
        ("--pipeline-model-parallel-size 3", True, "host: Megatron 0.21.0 itself objects: Number"),
        ("--moe-router-topkk 2", False, "did you mean --moe-router-topk?"),
        ("--moe_router_topk 2", False, "did you mean --moe-router-topk?"),
        ("\u2013moe-grouped-gemm", False, "did you mean --moe-grouped-gemm?"),
        ("--moe-router-topk two", False, "--moe-router-topk: invalid int value"),
        (f"{GRAPHS} atn", False, "--cuda-graph-modules atn is not allowed"),
        ("--moe-dropout 2", False, "--moe-dropout=2.0 is not allowed"),
        ("--moe-layer-freq '[9**9**9]'", False, "over 100000 layers"),
        ("--moe-layer-freq '[1]*99999*99999'", False, "over 100000 layers"),
        ("--pipeline-model-parallel-layout 'E(t*99999|)*99999L'", False, "over 100000 layers"),
        ('--moe-layer-freq \'[open("made","w")]\'', False, "--moe-layer-freq: invalid"),
        ("--yaml-cfg model.yaml", False, "is not read"),
    ],
)
def test_the_hosts_objections_are_not_our_refusals(verdict, tmp_path, flags, accepted, said):
    found = verdict(f"{COMMAND} {flags}")
    assert found[:2] == (accepted, [])
    assert said in found[2]
    assert not (tmp_path / "made").exists()


def test_flags_in_an_unknown_variable_are_not_taken_for_a_dense_model(verdict):
    accepted, _, text = verdict("torchrun pretrain_gpt.py $MODEL_ARGS --lr 1")
    assert not accepted
    assert "${MODEL_ARGS}" in text


def test_a_bad_file_hides_no_other(worker, tmp_path):
    (records,) = worker.verdicts(tmp_path, ["ls", f"{COMMAND} 'open", "\0", COMMAND])
    assert [record["accepted"] for record in records] == [False, False, False, True]
    assert [record["file"] for record in records] == ["0", "1", "2", "3"]
    assert "the ' on line 1 is never closed" in records[1]["notices"][0]


def test_without_megatron_training_only_our_script_can_be_checked(installed, tmp_path, tiny):
    ours = f"python -m moe_megatron.pretrain {tiny} --moe-router-dtype fp64"
    cases = installed.ranks(1).of("support.check_cases")
    ((stock, own),) = cases.verdicts(tmp_path, [COMMAND, ours])
    assert stock["accepted"] == installed.is_newest
    assert installed.is_newest or "--target megatron-0.21" in stock["notices"][0]
    assert own["refused"] == ["--moe-router-dtype"]


def test_a_run_refuses_in_the_same_words_before_megatron_builds(worker, verdict, tmp_path):
    lines = re.findall("^refused: (.*)", verdict(f"{COMMAND} {WRONG}")[2], re.M)
    (script := tmp_path / "script.py").write_text("raise SystemExit(7)")
    ((status, launched),) = worker.launch(script, f"{FLAGS} {SPEC} {WRONG}")
    (imported,) = worker.import_spec_in_a_stock_script(f"{FLAGS} {SPEC} {WRONG}")
    assert (status, len(lines)) == (2, 3)
    assert all(line in launched and line in imported for line in lines)


def test_the_launcher_announces_and_spares_megatron_a_kernel_that_we_replace(worker, tmp_path):
    (script := tmp_path / "script.py").write_text("import sys; print(*sys.argv[-2:])")
    flags = f"{FLAGS} {SPEC} --fp8-format e4m3 --moe-permute-fusion"
    ((status, said),) = worker.launch(script, flags)
    notice, arguments = said.splitlines()
    assert (status, arguments) == (0, "--fp8-format e4m3")
    assert notice.startswith("moe-layers: --fp8-format: Megatron's layers keep fp8")
