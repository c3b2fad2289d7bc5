"""fairseq as a host of recipes."""

from moe_fairseq.recipe.host import FairseqHost

__all__ = ["FairseqHost"]
