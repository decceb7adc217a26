from subflows.cli import main

raise SystemExit(main())
