"""Abele: PopTorch and PopART programs, compiled for CPUs and NVIDIA GPUs."""

__version__ = "0.1.0"
