"""`python -m moe_recipes` is the `moe-layers` command."""

from moe_recipes.cli import main

raise SystemExit(main())
