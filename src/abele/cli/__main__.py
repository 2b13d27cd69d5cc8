import sys

from abele.cli import main

sys.exit(main())
