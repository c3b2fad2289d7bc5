"""`--tokenizer moe_token_numbers`: text from the token numbers in a recipe's dictionary."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fairseq.data.encoders import register_tokenizer
from fairseq.dataclass import FairseqDataclass

from moe_fairseq.config.registering import unless_taken
from moe_layers.options import ConfigError

NAME = "moe_token_numbers"


@dataclass
class TokenNumbersConfig(FairseqDataclass):
    """Its flag."""

    moe_tokenizer_dir: str = field(
        default="", metadata={"help": "the data folder of a recipe's run, with its tokenizer"}
    )


@unless_taken(register_tokenizer(NAME, dataclass=TokenNumbersConfig))
class TokenNumbers:
    """Uses the SentencePiece model or the `tokenizer.json` in the folder, or else bytes."""

    def __init__(self, cfg: Any) -> None:
        folder = Path(cfg.moe_tokenizer_dir)
        if not cfg.moe_tokenizer_dir or not any(folder.glob("dict*.txt")):
            raise ConfigError(
                f"{NAME} needs --moe-tokenizer-dir: give OUT/data of a `moe-layers prepare`"
            )
        self._encode: Any = str.encode
        self._decode: Any = lambda tokens: bytes(tokens).decode(errors="replace")
        self._size = 256
        if (path := folder / "tokenizer.json").is_file():
            import tokenizers

            model = tokenizers.Tokenizer.from_file(str(path))
            model.no_truncation()
            model.no_padding()
            self._encode = lambda text: model.encode(text, add_special_tokens=False).ids
            self._decode, self._size = model.decode, max(model.get_vocab().values()) + 1
        elif (path := folder / "sentencepiece.model").is_file():
            import sentencepiece

            pieces = sentencepiece.SentencePieceProcessor(model_file=str(path))
            self._encode, self._decode, self._size = pieces.encode, pieces.decode, len(pieces)

    def encode(self, text: str) -> str:
        """The numbers of the tokens of `text`, with spaces between them."""
        return " ".join(map(str, self._encode(text)))

    def decode(self, symbols: str) -> str:
        """One line of text. Language tags and the embedding's spare rows stand for none."""
        numbers = (int(symbol) for symbol in symbols.split() if symbol.isdecimal())
        text = self._decode([number for number in numbers if number < self._size])
        return " ".join(text.splitlines())
