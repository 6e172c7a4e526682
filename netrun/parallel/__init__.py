"""Data-parallel training: each process, or rank, takes its own batches, and all learn the same."""

from netrun.parallel.launch import adopt, current_team, report_failure, use_gpus
from netrun.parallel.team import ALONE, Team

__all__ = ["ALONE", "Team", "adopt", "current_team", "report_failure", "use_gpus"]
