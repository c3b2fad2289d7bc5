"""For each patch, something that fails without it. Usage: probes.py DATA [--each] NAME...

With --each, every probe is run and its outcome printed.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch

DATA = sys.argv[1]


def mutable_defaults():
    import fairseq  # noqa: F401


def plugin_on_demand():
    from fairseq.trainer import Trainer

    from moe_layers import MoE, MoEConfig

    assert "moe_fairseq" not in sys.modules
    trainer = Trainer.__new__(Trainer, None, None, MoE(MoEConfig(4, 4, 4)), None)
    assert type(trainer) is not Trainer, "the stock trainer"


def checkpoint_classes():
    from fairseq import checkpoint_utils
    from fairseq.data import Dictionary

    with tempfile.NamedTemporaryFile() as file:
        state = {"cfg": None, "best_loss": np.float64(1), "model": {}, "optimizer": None}
        extras = [argparse.Namespace(a=1), Dictionary(), np.arange(3)]
        torch.save(state | {"extras": extras}, file.name)
        loaded = checkpoint_utils.torch.load(file.name)
    assert loaded["extras"][0].a == 1


def atomic_checkpoints():
    from fairseq import checkpoint_utils

    with tempfile.TemporaryDirectory() as folder:
        new, last = Path(folder, "new.pt"), Path(folder, "last.pt")
        new.write_text("new")
        last.write_text("old")
        with last.open() as before:
            checkpoint_utils.PathManager.copy(str(new), str(last), overwrite=True)
            assert (before.read(), last.read_text()) == ("old", "new"), "written in place"


def broadcast_objects():
    from fairseq.distributed import utils

    torch.save(argparse.Namespace(a=1), buffer := utils.io.BytesIO())
    buffer.seek(0)
    assert utils.torch.load(buffer).a == 1


def _stock_encoder():
    from support.fairseq_runs import DENSE_TRANSLATION, build

    model, _, batch = build(DATA, f"{DENSE_TRANSLATION} --arch transformer")
    model.load_state_dict(model.state_dict())
    with torch.no_grad():
        model.eval()(**batch["net_input"])


def encoder_fast_path():
    _stock_encoder()


def torch_version_suffix():
    _stock_encoder()


def numpy_aliases():
    from fairseq.data.data_utils import get_buckets

    assert list(get_buckets(np.arange(10), 2)) == [4, 9]


def _train(more, **options):
    from support.fairseq_runs import LM, train

    with tempfile.TemporaryDirectory() as out:
        train(DATA, f"{LM} {more} --max-update 1", Path(out), **options)


def trainer_class():
    try:
        _train("--criterion cross_entropy", metrics=False)
    except ValueError:
        return
    raise AssertionError("it trained without the balance loss")


def awaited_save():
    """On one rank, what is left of it is the explanation of a full disk."""
    from support.fairseq_cases import full_disk

    try:
        with full_disk("write"):
            _train("--disable-validation")
    except OSError as error:
        assert "the disk is full" in str(error)


def bf16_without_tpu():
    _train("--bf16")


def fp16_on_cpu():
    _train("--fp16 --moe-freq 0 --moe-expert-count 0")  # with experts, our trainer never flattens


def overflow_on_cpu():
    _train("--fp16 --fp16-init-scale 1000000")


def pytorch_ddp_on_cpu():
    from fairseq.dataclass.configs import DistributedTrainingConfig
    from fairseq.models import DistributedFairseqModel

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    DistributedFairseqModel(
        DistributedTrainingConfig(tpu=False), torch.nn.Linear(1, 1), None, "cpu"
    )
    torch.distributed.destroy_process_group()


def prefetch_at_exit():
    from fairseq.data.iterators import BufferedIterator

    class Endless:
        def __len__(self):
            return 10**9

        def __iter__(self):
            while True:
                yield (torch.ones(300, 300) @ torch.ones(300, 300)).sum()

    next(BufferedIterator(10**6, Endless()))


def plugin_for_checkpoints():
    from fairseq.models.transformer_lm import TransformerLanguageModel

    from support.processes import FIXTURES

    assert "moe_fairseq" not in sys.modules
    with tempfile.TemporaryDirectory() as folder:
        state = torch.load(FIXTURES / "fairseq_format_1.pt", weights_only=False)
        state["cfg"]["criterion"] = None  # so that the model alone asks for the plugin
        torch.save(state, f"{folder}/model.pt")
        hub = TransformerLanguageModel.from_pretrained(folder, data_name_or_path=DATA)
    assert hub.score("a b c")["score"].isfinite()


def plugin_by_name():
    from fairseq import utils

    utils.import_user_module(argparse.Namespace(user_dir="moe_fairseq"))
    assert "moe_fairseq" in sys.modules


def converted_speech_models():
    from fairseq import checkpoint_utils
    from fairseq.data import Dictionary

    words = Dictionary.load(f"{DATA}/dict.txt")
    state = {
        "args": argparse.Namespace(task_dictionaries={"dictionaries": [vars(words)]}),
        "optimizer_history": [{"lr_scheduler_state": {}}],
        "extra_state": {},
    }
    with mock.patch.object(checkpoint_utils, "convert_namespace_to_omegaconf", lambda _: None):
        assert checkpoint_utils._upgrade_state_dict(state)["task_state"]["dictionaries"] == [words]


def bert_init_on_meta():
    from fairseq.models.roberta.model import init_bert_params

    init_bert_params(torch.nn.Linear(2, 2, device="meta"))
    init_bert_params(linear := torch.nn.Linear(2, 2))
    assert not linear.bias.any()


def _parse(parser, words, **options):
    from fairseq import options as parsing

    return parsing.parse_args_and_arch(getattr(parsing, parser)(), words.split(), **options)


def denoising_flags():
    words = f"{DATA} --arch bart_base --task denoising --max-source-positions 77"
    args = _parse("get_training_parser", words)
    assert (args.max_source_positions, args.max_target_positions) == (77, 1024)


def mbart_translation():
    from fairseq import tasks

    words = f"{DATA} --arch mbart_base --task translation_from_pretrained_bart -s src -t tgt"
    task = tasks.setup_task(_parse("get_training_parser", f"{words} --langs src,tgt"))
    task.load_dataset("valid")
    batch = task.dataset("valid").collater([task.dataset("valid")[0]])
    task.tokenizer, (target,) = None, batch["target"]
    assert task.tgt_dict[target[-1]] == "[tgt]"
    search = argparse.Namespace(generate=lambda *_, **__: [[{"tokens": target[-1:]}]])
    score = task._inference_with_bleu(search, batch, None)
    assert (score.sys_len, score.ref_len) == (0, len(target) - 2)


def ranking_criterion():
    from fairseq.tasks.sentence_ranking import SentenceRankingTask

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input0").symlink_to(DATA)
        args = argparse.Namespace(data=folder, criterion="moe_sentence_ranking")
        assert "<mask>" in SentenceRankingTask.setup_task(args).source_dictionary


def allowed_tokens():
    from fairseq.hub_utils import GeneratorHubInterface

    from support.fairseq_runs import TRANSLATION, configure, tasks

    task = "--task translation_multi_simple_epoch --lang-pairs src-tgt --decoder-langtok"
    cfg = configure(DATA, f"{TRANSLATION} {task} --langs src,tgt")
    task = tasks.setup_task(cfg.task)
    hub = GeneratorHubInterface(cfg, task, [task.build_model(cfg.model)]).eval()
    assert isinstance(hub.translate("a b c", max_len_b=3), str)

    def allowed(_, prefix):
        words = ["c", "</s>"] if len(prefix) > 1 else ["__tgt__"]
        return [*map(task.target_dictionary.index, words)]

    found = hub.translate("a b c", max_len_b=4, min_len=3, prefix_allowed_tokens_fn=allowed)
    assert {*found.split()} == {"__tgt__", "c"}


def gathering_on_cpu():
    from fairseq.distributed import utils

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    assert utils.all_gather_list({"a": 1}) == [{"a": 1}]
    torch.distributed.destroy_process_group()


def command_line():
    import moe_fairseq  # noqa: F401

    _, unknown = _parse("get_generation_parser", f"{DATA} --is-moe", parse_known=True)
    assert not unknown, unknown


def users_names_first():
    import moe_fairseq  # noqa: F401  # isort: skip
    from fairseq import criterions, models

    criterion = type("Own", (criterions.FairseqCriterion,), {"__module__": "own"})
    model = type("Own", (models.BaseFairseqModel,), {"__module__": "own"})
    criterions.register_criterion("moe_masked_lm")(criterion)
    models.register_model("moe_roberta")(model)
    for arch in ("moe_roberta_base", "moe_bart_base"):
        models.register_model_architecture("moe_roberta", arch)(vars)
        assert models.ARCH_MODEL_REGISTRY[arch] is model
    assert criterions.CRITERION_REGISTRY["moe_masked_lm"] is criterion
    assert "moe_masked_lm" not in criterions.CRITERION_DATACLASS_REGISTRY
    assert "moe_roberta_large" not in models.ARCH_MODEL_REGISTRY


def _outcome(probe):
    try:
        probe()
    except Exception as error:
        return repr(error)
    return "passed"


if __name__ == "__main__":
    if "torch_version_suffix" in sys.argv:
        torch.__version__ = type(torch.__version__)(
            torch.__version__.partition("+")[0] + "a0+50eac81"
        )
    if sys.argv[2] == "--each":
        for name in sys.argv[3:]:
            print(f"probe {name}: {_outcome(globals()[name])}")
    else:
        for name in sys.argv[2:]:
            globals()[name]()
