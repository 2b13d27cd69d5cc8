"""Graphs as arguments."""

from abele.frontends.geometric.arguments import PyGArgsParser, registerCustomArgParsers

__all__ = ["PyGArgsParser", "registerCustomArgParsers"]
