"""Divides one file between training and testing."""

from netrun.formats.diagnostics import Place
from netrun.proto import caffe_pb2


def part_for_phase(count: int, holdout: float, phase: int, unit: str, place: Place) -> slice:
    """Return which of `count` records a phase reads. TEST gets the last ones, or with 0 all."""
    if not 0 <= holdout < 1:
        raise place.error(
            "`holdout` must be from 0 up to, but not, 1", help="0.1 keeps a tenth for testing"
        )
    if holdout == 0:
        return slice(None)
    kept = count - round(count * holdout)
    if not 0 < kept < count:
        raise place.error(
            f"cannot hold out {holdout:g} of only {count:,} {unit}",
            help="training and testing each need some; give more data",
        )
    return slice(kept, None) if phase == caffe_pb2.TEST else slice(kept)
