"""The order in which a blend of corpora is drawn. Only the weights decide it."""

from collections.abc import Sequence

import torch

from moe_layers.options import ConfigError

# The order repeats after this many samples. A resumed run depends on it, so it never changes.
_PERIOD = 1_000_000


class BlendOrder:
    """Interleaves corpora so that every stretch of samples has each in nearly its share.

    Args:
        weights: one above 0 for each corpus. Shares are rounded to millionths.

    Attributes:
        shares: each corpus's part of the samples.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self._counts = [round(_PERIOD * (weight / sum(weights))) for weight in weights]
        if min(self._counts) < 1:
            raise ConfigError(
                f"the weight {min(weights):g} is under a millionth of the blend, and would never "
                "be drawn: raise it, or leave that corpus out"
            )
        self.shares = [count / sum(self._counts) for count in self._counts]
        places = [torch.arange(count, device="cpu") for count in self._counts]
        due = torch.cat([(own.double() + 0.5) / len(own) for own in places])
        order = due.argsort(stable=True)
        self._corpora = torch.cat([own * 0 + at for at, own in enumerate(places)])[order]
        self._places = torch.cat(places)[order]

    def __getitem__(self, position: int) -> tuple[int, int]:
        """Return the corpus of the sample at `position`, and how many it gave before that one."""
        periods, at = divmod(position, len(self._corpora))
        corpus = int(self._corpora[at])
        return corpus, periods * self._counts[corpus] + int(self._places[at])

    def drawn(self, samples: int) -> list[int]:
        """Return how many of the first `samples` come from each corpus."""
        periods, rest = divmod(samples, len(self._corpora))
        begun = self._corpora[:rest].bincount(minlength=len(self._counts)).tolist()
        return [periods * count + more for count, more in zip(self._counts, begun, strict=True)]
