"""`poprun`: starts the instances of a program on one host or several, and stops them all if one fails."""

import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    from abele.launch.flags import parse
    from abele.launch.supervisor import launch

    try:
        return launch(parse(argv))
    except OSError as error:
        print(f"poprun: cannot start the instances: {error}", file=sys.stderr)
        return 1
