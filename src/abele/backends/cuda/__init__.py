"""Runs a program on a GPU: Inductor fuses its kernels, and CUDA graphs launch them. See docs/gpu.md."""

from abele.backends import replay
from abele.backends.cuda.estimate import estimate, update_saving
from abele.backends.cuda.executable import Compiled, replayed
from abele.backends.interface import Backend

REPLAY = replay.BACKEND._replace(compile=replayed)
#: Inductor itself finds the parts of a tensor that can be written where they lie.
BACKEND = Backend("native", Compiled, ("in_place",), estimate, update_saving)
