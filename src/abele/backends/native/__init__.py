"""Compiles programs to machine code for the CPU."""

from abele.backends.interface import Backend
from abele.backends.native.compiler import compile_for_cpu
from abele.backends.native.estimate import estimate

BACKEND = Backend("native", compile_for_cpu, estimate=estimate)
