"""Progress bars, on stderr."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from rich.console import Console, RenderableType
from rich.constrain import Constrain
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    Task,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from netrun.solver import Observer, Solver
from netrun.solver.scores import Evaluation, Score, feeds


class ProgressBar(Progress, Observer):
    """Shows a solver during a `with` block. It looks at each redraw, so iterations pay nothing."""

    def __init__(self, solver: Solver) -> None:
        self._solver, self._first = solver, solver.iter
        self._per_iteration, self._unit = _examples_per_iteration(solver)
        self._headline = ""
        super().__init__(
            BarColumn(bar_width=None),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(compact=True, elapsed_when_finished=True),
            console=Console(stderr=True),
            refresh_per_second=5,
        )
        self.add_task("", total=max(solver.param.max_iter, solver.iter), completed=solver.iter)
        solver.observers.append(self)

    def get_renderables(self) -> Iterable[RenderableType]:
        for task in self.tasks:
            self.update(task.id, completed=self._solver.latest_iteration)
            self.update(task.id, description=self._describe(task))
            # The margin is for the "^C" that a terminal echoes, which must not start a new line.
            yield Constrain(self.make_tasks_table([task]), self.console.width - 3)

    def on_test(self, number: int, evaluation: Evaluation) -> None:
        counts = Counter(score.name for score in evaluation.scores)
        scalars = [score for score in evaluation.scores if counts[score.name] == 1]
        if number == 0:
            metrics = (score for score in scalars if not score.loss_weight)
            self._headline = next(map(_brief, metrics), f"test loss {evaluation.loss:.4g}")
        which = f"test #{number}" if len(self._solver.test_nets) > 1 else "test"
        width = len(str(self._solver.param.max_iter))
        parts = [f"iteration {self._solver.iter:{width}}", which, *map(_brief, scalars)]
        # Training goes on when its terminal has been closed.
        with suppress(OSError):
            self.console.out("  ".join(parts), highlight=False)

    def _describe(self, task: Task) -> str:
        if (loss := self._solver.loss) is None:
            return "starting"
        parts = [f"loss {loss:#.3g}".ljust(len("loss 0.00123")), self._headline]
        # The recent speed leaves out the time spent compiling, but takes two redraws to measure.
        overall = (task.completed - self._first) / (task.elapsed or 1)
        speed = (task.speed or overall) * self._per_iteration
        parts.append(f"{speed:,.{1 if speed < 100 else 0}f} {self._unit}/s")
        return "  ".join(filter(None, parts))


@contextmanager
def download_bar(name: str, size: int) -> Iterator[Callable[[int], None]]:
    """Give a function to call with each count of bytes that arrive. Only a terminal shows it."""
    console = Console(stderr=True)
    columns = name, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        yield partial(bar.advance, bar.add_task(name, total=size))


def _brief(score: Score) -> str:
    return f"{score.name} {score.value:#.4g}"


def _examples_per_iteration(solver: Solver) -> tuple[int, str]:
    net = solver.net.assembly
    shape = next((blob.shape for blob in net.blobs.values() if blob.shape), (1,))
    batch_size = next((feed.batch_size for feed in feeds(net)), shape[0])
    count = batch_size * solver.param.iter_size * solver.team.size
    return count, "images" if len(shape) == 4 and shape[2:] != (1, 1) else "examples"
