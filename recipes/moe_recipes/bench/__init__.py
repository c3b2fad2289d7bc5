"""`moe-layers bench`: our modules beside a bound and the peers that are installed."""
