"""Finds the user's line among the frames of torch and of Abele."""

import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

import torch

import abele

_NOT_THE_USERS = (
    *(os.path.dirname(path) + os.sep for path in (torch.__file__, abele.__file__)),
    sys.modules["contextlib"].__file__ or "<",
    "<",
)


def user_line(error: BaseException | None = None) -> str:
    """`file:line` of the user's innermost frame: now, or when `error` was raised."""
    frames: Iterable[tuple[FrameType, int]]
    frames = reversed(list(traceback.walk_tb(error.__traceback__))) if error else traceback.walk_stack(sys._getframe())
    for frame, line in frames:
        if not frame.f_code.co_filename.startswith(_NOT_THE_USERS):
            return f"{frame.f_code.co_filename}:{line}"
    return ""
