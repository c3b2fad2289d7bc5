"""Between text and a trained model's token ids, which need not be the tokenizer's."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from moe_layers.options import ConfigError
from moe_recipes.data.prepared import describe
from moe_recipes.data.tokenizers import Bytes, Tokenizer, open_saved


class _Symbols(Tokenizer):
    """For binarised data without a tokenizer: its own symbols, with spaces between them."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self._symbols, self._numbers = symbols, {symbol: at for at, symbol in enumerate(symbols)}
        self.size, self.between_documents, self.files = len(symbols), [], {}

    def encode(self, text: str) -> Sequence[int]:
        for word in (word for word in text.split() if word not in self._numbers):
            raise ConfigError(
                f"--prompt: {word!r} is no symbol of the binarised data, such as "
                f"{self._symbols[-1]!r}: use those, or train with data.tokenizer"
            )
        return [self._numbers[word] for word in text.split()]

    def decode(self, tokens: list[int]) -> str:
        return " ".join(map(self.piece, tokens))

    def piece(self, token: int) -> str:
        return self._symbols[token]


class Vocabulary:
    """The run's tokenizer, followed by the host's dictionary.

    Args:
        data: the run's folder of prepared data, or else the tokenizer itself.
        symbols: the host's dictionary, in which each entry is a tokenizer's id or its piece of
            text. None if the model uses the tokenizer's ids.
        size: the number of ids, if there is no dictionary.
    """

    def __init__(
        self, data: Path | Tokenizer, symbols: Sequence[str] | None, size: int = 0
    ) -> None:
        symbols = symbols or [str(token) for token in range(size)]
        if isinstance(data, Path):
            data = open_saved(data) or (_Symbols(symbols) if describe(data).binarized else Bytes())
        self._tokenizer = data
        numbered = 2 * sum(symbol.isdecimal() for symbol in symbols) > len(symbols)
        name = (
            str if numbered and not isinstance(self._tokenizer, _Symbols) else self._tokenizer.piece
        )
        places = {symbol: at for at, symbol in enumerate(symbols)}
        names = map(name, range(self._tokenizer.size))
        self._to_model = {token: places[one] for token, one in enumerate(names) if one in places}
        self._from_model = {place: token for token, place in self._to_model.items()}
        self.end = [self._to_model.get(token) for token in self._tokenizer.between_documents]

    @property
    def known(self) -> list[int]:
        """The model's ids that stand for text."""
        return sorted(self._from_model)

    def encode(self, text: str) -> list[int]:
        """Return the model's ids for a prompt. A token that the dictionary lacks is refused."""
        tokens = list(self._tokenizer.encode(text))
        for token in (token for token in tokens if token not in self._to_model):
            raise ConfigError(
                f"--prompt: the model's dictionary lacks {self._tokenizer.piece(token)!r}: "
                "use other words"
            )
        if not tokens:
            raise ConfigError("--prompt gives no token: write a few words")
        return [self._to_model[token] for token in tokens]

    def numbered(self, tokens: Iterable[int]) -> list[int]:
        """Return the model's ids for the tokenizer's. One that the model lacks is refused."""
        try:
            return [self._to_model[token] for token in tokens]
        except KeyError as error:
            piece = self._tokenizer.piece(error.args[0])
            raise ConfigError(
                f"the model lacks the token {piece!r}: use its own tokenizer, or another text"
            ) from None

    def decode(self, tokens: list[int]) -> str:
        """Return the text of the model's ids, without the host's special symbols."""
        known = (token for token in tokens if token in self._from_model)
        return self._tokenizer.decode([self._from_model[token] for token in known])
