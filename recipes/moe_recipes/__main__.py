from moe_recipes.cli import main

raise SystemExit(main())
