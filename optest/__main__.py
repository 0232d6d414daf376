"""`python -m optest`."""

from optest.cli.main import main

raise SystemExit(main())
