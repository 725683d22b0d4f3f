from nbpkg.cli import main

raise SystemExit(main())
