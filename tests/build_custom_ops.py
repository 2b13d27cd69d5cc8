"""Build the C++ ops that the tests load, the way a user builds their own."""

from pathlib import Path

import abele

FOLDER = Path(__file__).parent / "custom_ops"


def build():
    return abele.build_op_library(FOLDER / "attribute_ops.cpp", FOLDER / "libcustom_attribute_ops.so", ["-O0"])


if __name__ == "__main__":
    print(build())
