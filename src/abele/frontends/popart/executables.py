"""Saved executables."""
