"""The ops that Graphcore's applications and libraries wrote against Poplar, as torch calls that compile."""
