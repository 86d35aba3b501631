import sys

from eqsat_hlo.cli.main import main

sys.exit(main())
