"""`translation_multi_simple_epoch`, validated for each pair: loss, BLEU and the experts in use."""

import functools
import json
import logging
import statistics
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from fairseq import metrics, tasks
from fairseq.data import encoders
from fairseq.data.multilingual.multilingual_utils import get_lang_tok
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from sacrebleu.metrics import BLEU
from torch import Tensor

from moe_fairseq.config import flags
from moe_fairseq.config.registering import unless_taken
from moe_fairseq.generation.pair_batches import PAIR, PairBatches
from moe_layers import MoE
from moe_layers.monitoring.metrics import MetricsWriter, validation_file
from moe_layers.options import ConfigError

logger = logging.getLogger(__name__)

NAME = "moe_translation_multi_simple_epoch"
# Sums that ranks and batches add up. fairseq prints no metric that begins with an underscore.
_LOSSES = "_pair_losses"  # [pairs, 2]: nats and tokens
_MATCHES = "_pair_matches"  # [pairs, 10]: both lengths, then matched and all n-grams of 4 orders
_LOADS = "_language_loads"  # [languages, layers, experts]


def json_flag(args: Any, name: str) -> dict[str, Any]:
    """The JSON object that the field `name` of `args` holds."""
    try:
        return dict(json.loads(getattr(args, name)))
    except (TypeError, ValueError):
        raise ConfigError(
            f"{flags.flag(name)} {getattr(args, name)} is not allowed: "
            'use a JSON object, such as {"beam": 4}'
        ) from None


def _bleu(matches: Tensor) -> float:
    found, wanted, *counts = matches.long().tolist()
    return float(BLEU.compute_bleu(counts[:4], counts[4:], found, wanted, "exp").score)


def _bleu_of_pair(pair: int, meters: Any) -> float:
    return round(_bleu(meters[_MATCHES].sum[pair]), 2)


def _mean_bleu(meters: Any) -> float:
    """Each pair counts alike, whatever its size."""
    return round(statistics.mean(_bleu(row) for row in meters[_MATCHES].sum if row.any()), 2)


@unless_taken(tasks.register_task(NAME))
class MoEMultilingualTask(TranslationMultiSimpleEpochTask):
    """Trains as the stock task does, and takes the `--eval-bleu` flags of `translation`."""

    @staticmethod
    def add_args(parser: Any) -> None:
        """Give `parser` the stock task's flags, and those for BLEU."""
        TranslationMultiSimpleEpochTask.add_args(parser)
        add = parser.add_argument
        add("--eval-bleu", action="store_true", help="log each pair's BLEU, and their mean")
        add("--eval-bleu-args", default="{}", help='the search, as JSON: {"beam": 4}')
        add("--eval-bleu-detok", default="space", help="the tokenizer that is undone first")
        add("--eval-bleu-detok-args", default="{}", help="its settings, as JSON")
        add("--eval-bleu-remove-bpe", nargs="?", const="@@ ", help="as --post-process")
        add("--eval-tokenized-bleu", action="store_true", help="do not tokenize the text again")
        add("--eval-bleu-print-samples", action="store_true", help="log one from each batch")

    def __init__(self, args: Any, langs: list[str], dicts: Any, training: bool) -> None:
        super().__init__(args, langs, dicts, training)
        self._log: MetricsWriter | None = None
        self._is_first_subset = False

    def load_dataset(self, split: str, *arguments: Any, **options: Any) -> None:
        """As the stock task, but no batch of held-out data mixes pairs."""
        super().load_dataset(split, *arguments, **options)
        if self.training and split != getattr(self.args, "train_subset", None):
            self.datasets[split] = PairBatches(self.datasets[split].datasets)

    def build_model(self, args: Any, from_checkpoint: bool = False) -> Any:
        """Build the model that `args` describe, and what validating it needs."""
        model = super().build_model(args, from_checkpoint)
        self._layers = [name for name, one in model.named_modules() if isinstance(one, MoE)]
        self._experts = [model.get_submodule(name).config.num_experts for name in self._layers]
        self._metrics_file = flags.read(args, "moe_metrics_file")
        if self.args.eval_bleu:
            settings = json_flag(self.args, "eval_bleu_detok_args")
            self._tokenizer = encoders.build_tokenizer(
                Namespace(tokenizer=self.args.eval_bleu_detok, **settings)
            )
            search = Namespace(**json_flag(self.args, "eval_bleu_args"))
            # The stock task's own method wants one target language.
            self._generator = tasks.FairseqTask.build_generator(self, [model], search)
        return model

    def valid_step(self, sample: Any, model: Any, criterion: Any) -> tuple[Any, Any, Any]:
        """The stock result for `sample`, with the sums of its pair in the log."""
        loss, size, log = super().valid_step(sample, model, criterion)
        if (pair := sample.get(PAIR)) is None:  # the training data is being validated
            return loss, size, log
        nats = log.get("nll_loss", log.get("inner_loss", log["loss"]))
        log[_LOSSES] = self._row_of(pair, [float(nats), sample["ntokens"]])
        if self.args.eval_bleu:
            log[_MATCHES] = self._row_of(
                pair, self._matches(sample, model, self.target_langs[pair])
            )
        if (loads := log.get("moe_loads")) is not None:
            log[_LOADS] = torch.zeros(len(self.langs), *loads.shape, dtype=torch.float64)
            for at, (name, load) in enumerate(zip(self._layers, loads.cpu(), strict=True)):
                side = self.source_langs if name.startswith("encoder.") else self.target_langs
                log[_LOADS][self.langs.index(side[pair]), at] = load
        return loss, size, log

    def _row_of(self, pair: int, values: list[float]) -> Tensor:
        rows = torch.zeros(len(self.lang_pairs), len(values), dtype=torch.float64)
        rows[pair] = torch.tensor(values, dtype=torch.float64)
        return rows

    def _matches(self, sample: Any, model: Any, language: str) -> list[float]:
        start: dict[str, Any] = {}
        if spec := self.args.langtoks["main"][1]:
            if self.args.lang_tok_replacing_bos_eos:
                start["bos_token"] = self.data_manager.get_decoder_langtok(language, spec)
            else:
                start["prefix_tokens"] = sample["target"][:, :1]
        beams = self._generator.generate([model], sample, **start)
        # An unknown token must not match another, nor be cut into several words.
        found = [self._text(beam[0]["tokens"], "UNKNOWNINHYPOTHESIS") for beam in beams]
        wanted = [self._text(target, "UNKNOWNINREFERENCE") for target in sample["target"]]
        if self.args.eval_bleu_print_samples:
            logger.info("%s hypothesis: %s; reference: %s", language, found[0], wanted[0])
        scorer = BLEU(tokenize="none" if self.args.eval_tokenized_bleu else None, force=True)
        score = scorer.corpus_score(found, [wanted])
        return [score.sys_len, score.ref_len, *score.counts, *score.totals]

    @functools.cached_property
    def _not_text(self) -> set[int]:
        symbols, spec = self.target_dictionary, self.args.langtoks["main"][1] or "main"
        tags = (get_lang_tok(language, self.args.lang_tok_style, spec) for language in self.langs)
        return {symbols.pad(), *(symbols.index(tag) for tag in tags if tag in symbols)}

    def _text(self, tokens: Tensor, unknown: str) -> str:
        text = self.target_dictionary.string(
            tokens.tolist(),
            self.args.eval_bleu_remove_bpe,
            extra_symbols_to_ignore=self._not_text,
            unk_string=unknown,
        )
        return str(self._tokenizer.decode(text) if self._tokenizer else text)

    def reduce_metrics(self, logging_outputs: list[dict[str, Any]], criterion: Any) -> None:
        """Log the stock metrics; in validation also `bleu_PAIR`, and their mean as `bleu`."""
        super().reduce_metrics(logging_outputs, criterion)
        for key in (_LOSSES, _MATCHES, _LOADS):
            if parts := [log[key].cpu() for log in logging_outputs if key in log]:
                metrics.log_scalar(key, total := torch.stack(parts).sum(0))
                if key == _MATCHES:
                    metrics.log_derived("bleu", _mean_bleu)
                    for pair in total.any(1).nonzero().flatten().tolist():
                        of_pair = functools.partial(_bleu_of_pair, pair)
                        metrics.log_derived(f"bleu_{self.lang_pairs[pair]}", of_pair, priority=21)

    def begin_valid_epoch(self, epoch: int, model: Any) -> None:
        """Called by the trainer before each validation."""
        super().begin_valid_epoch(epoch, model)
        self._is_first_subset = True

    def post_validate(self, model: Any, stats: dict[str, Any], meters: Any) -> None:
        """Write the first `--valid-subset`'s results beside `--moe-metrics-file`."""
        is_first, self._is_first_subset = self._is_first_subset, False
        is_writer = not dist.is_initialized() or dist.get_rank() == 0
        if is_first and is_writer and self._metrics_file and _LOSSES in meters:
            self._log = self._log or MetricsWriter(validation_file(Path(self._metrics_file)))
            self._log.write({"step": stats["num_updates"]} | self._record(meters))

    def _record(self, meters: Any) -> dict[str, Any]:
        losses, has_bleu = meters[_LOSSES].sum, _MATCHES in meters
        record: dict[str, Any] = {"loss": float(losses[:, 0].sum() / losses[:, 1].sum())}
        record |= {"bleu": _mean_bleu(meters)} if has_bleu else {}
        record["pairs"] = {
            name: {"loss": nats / tokens}
            | ({"bleu": _bleu_of_pair(at, meters)} if has_bleu else {})
            for at, (name, (nats, tokens)) in enumerate(
                zip(self.lang_pairs, losses.tolist(), strict=True)
            )
            if tokens
        }
        if _LOADS in meters:
            by_layer = meters[_LOADS].sum.long().transpose(0, 1).tolist()
            record["tokens_per_expert"] = [
                {
                    name: load[:experts]
                    for name, load in zip(self.langs, loads, strict=True)
                    if any(load)
                }
                for experts, loads in zip(self._experts, by_layer, strict=True)
            ]
        return record
