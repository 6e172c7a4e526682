"""Nets: building them from a NetParameter, and running their passes."""

from netrun.net.net import Net

__all__ = ["Net"]
