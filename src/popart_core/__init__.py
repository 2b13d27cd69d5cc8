"""The SDK's extension module, which some programs import in place of `popart`."""

from popart import *  # noqa: F403
