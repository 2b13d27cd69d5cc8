import sys

from abele.launch import main

sys.exit(main())
