"""How the progress bar, the report and a run's folder follow a solver."""

from netrun.solver.scores import Evaluation


class Observer:
    """Hears of a solver's results. Unlike a callback, it does not split the compiled iteration."""

    def on_display(self, iteration: int, loss: float, rate: float) -> None:
        """Called wherever the log shows the loss."""

    def on_test_batch(self, number: int, batch: int) -> None:
        """Called after each batch of a test net that this rank has run."""

    def on_test(self, number: int, evaluation: Evaluation) -> None:
        """Called after a pass of the test net with this number."""

    def on_snapshot(self, state_file: str) -> None:
        """Called, on rank 0, after a snapshot has been written."""
