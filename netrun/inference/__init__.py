"""Puts trained models to use: deploy nets and predictions."""

from netrun.inference.model import Model, load_model
from netrun.inference.predictor import Predictor, predict
from netrun.inference.preprocessing import Preprocessing
from netrun.inference.results import Box, Guess, Prediction

__all__ = [
    "Box",
    "Guess",
    "Model",
    "Prediction",
    "Predictor",
    "Preprocessing",
    "load_model",
    "predict",
]
