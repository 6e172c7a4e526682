"""Recurrent layers: each unrolls into a subnet of ordinary layers."""

from netrun.layers.recurrent import cells
from netrun.layers.recurrent.base import RecurrentLayer

__all__ = ["RecurrentLayer", "cells"]
