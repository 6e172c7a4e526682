"""What a run keeps besides its last weights: metrics, the best weights and a report."""

from netrun.runs.report.recorder import Recorder

__all__ = ["Recorder"]
