"""Runs: training that leaves a folder behind, from which its result can be scored later."""

from netrun.runs.folder import Run
from netrun.runs.inputs import read_net, read_recipe, refuse_folder
from netrun.runs.own_data import class_names, use_data
from netrun.runs.preparing import prepare, prepare_to_resume, prepare_to_score
from netrun.runs.sampling import TextModel
from netrun.runs.scoring import score, score_batches
from netrun.runs.training import Training

__all__ = [
    "Run",
    "TextModel",
    "Training",
    "class_names",
    "prepare",
    "prepare_to_resume",
    "prepare_to_score",
    "read_net",
    "read_recipe",
    "refuse_folder",
    "score",
    "score_batches",
    "use_data",
]
