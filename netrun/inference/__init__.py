"""Puts trained models to use: deploy nets and predictions."""

from netrun.inference.model import Model, load_model
from netrun.inference.preprocessing import Preprocessing

__all__ = ["Model", "Preprocessing", "load_model"]
