"""`netrun predict`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import click

from netrun.cell import Shape
from netrun.cli import options
from netrun.cli.messages import StderrHandler, pass_stderr
from netrun.cli.models import flags
from netrun.cli.output import json_option, print_json
from netrun.errors import NetrunError
from netrun.logs import NOTICE, log
from netrun.runs import Run


def _numbers(text: str) -> list[float]:
    """Read `104,117,123` or `1/127.5`."""
    terms = (word.partition("/") for word in text.split(","))
    try:
        return [float(Fraction(above) / Fraction(below or 1)) for above, _, below in terms]
    except ArithmeticError:
        raise ValueError(f"{text!r} is not finite.") from None
    except ValueError:
        raise ValueError(f"{text!r} is not a list of numbers such as 1/255 or 1,2,3.") from None


def _mean(text: str) -> list[float] | Path:
    return Path(text) if Path(text).suffix[1:].isalpha() else _numbers(text)


def _classes(text: str) -> list[str] | Path:
    is_list = ("," in text or "." not in text) and not os.path.exists(text)  # noqa: PTH110
    return [name.strip() for name in text.split(",")] if is_list else Path(text)


def _size(text: str) -> Shape:
    if len(sizes := flags.parse_shape(text)) > 2:
        raise ValueError(f"{text!r} is not a height and a width.")
    return sizes[0], sizes[-1]


@click.command()
@click.argument("paths", type=options.PATH, nargs=-1, metavar="[RUN | NET WEIGHTS] INPUT...")
@click.option("--model", type=options.PATH, metavar="NET", help="NET, under any file name.")
@click.option("--weights", type=options.PATH, metavar="FILE", help="WEIGHTS, likewise.")
@click.option("--mean", type=_mean, metavar="B,G,R|FILE", help="Subtract these, or a mean image.")
@click.option("--scale", type=_numbers, metavar="X", help="Then multiply, as by 1/255.")
@click.option("--rgb", is_flag=True, help="The net takes red first. So does --mean, then.")
@click.option("--resize", type=_size, metavar="HxW", help="Resize to this, and crop the middle.")
@click.option("--shape", type=flags.parse_shape, metavar="NxCxHxW", help="The input's shape.")
@click.option("--keep-size", is_flag=True, help="Fit the net to each picture, not the reverse.")
@click.option("--classes", type=_classes, metavar="FILE|A,B", help="The names of the classes.")
@click.option(
    "--top",
    type=click.IntRange(min=1),
    default=5,
    metavar="N",
    help="How many classes. Default: 5.",
)
@click.option("--threshold", default=0.5, metavar="X", help="A box's least score. Default: 0.5.")
@click.option("--blob", "blobs", multiple=True, metavar="NAME", help="Give this blob's values.")
@click.option(
    "--save", type=options.PATH, metavar="DIR", help="Write annotated pictures, and arrays, here."
)
@click.option("--csv", "as_csv", is_flag=True, help="Print the result as CSV.")
@json_option
@options.stage
@options.gpu
@pass_stderr
def predict(
    stderr: StderrHandler,
    /,
    paths: Sequence[Path],
    model: Path | None,
    weights: Path | None,
    save: Path | None,
    as_csv: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Give a trained net's classes, boxes or maps for pictures, tables or arrays.

    An INPUT is a picture, a folder of them, or a .csv, .npy or .npz file. With nothing else, the
    net is the latest run under `runs`. A run or a training net knows its preprocessing. A deploy
    net does not: take --mean, --scale and --rgb from its authors.

    \b
    Examples:
      netrun predict photo.jpg
      netrun predict runs/001-lenet digits/ --top 1 --csv
      netrun predict deploy.prototxt faces.caffemodel photo.jpg --mean 104,177,123 --save out
    """
    from netrun.inference import Predictor, tabulate
    from netrun.inference.saving import Saver

    stderr.keep_to_notes()
    if as_csv and as_json:
        raise click.UsageError("Give --csv or --json, not both.")
    source, weights, inputs = _sort_paths(paths, model, weights)
    if isinstance(source, Run):
        log.log(NOTICE, "Predicting with %s", source.folder)
    predictor = Predictor(source, weights, **settings)
    log.log(NOTICE, "Preprocessing: %s", predictor.preprocessing.describe(predictor.channels))
    if not predictor.model.preprocessing and predictor.channels and not _scales(settings):
        log.log(NOTICE, "This net does not state its --mean and --scale. Most need them.")
    unreadable: list[NetrunError] = []
    predictions = predictor.stream(inputs, unreadable.append)
    if saver := save and Saver(save):
        predictions = map(saver.save, predictions)
    if as_json:
        print_json([prediction.as_dict() for prediction in predictions])
    else:
        click.echo((tabulate.as_csv if as_csv else tabulate.as_table)(predictions), nl=False)
    if saver:
        more = f" and {len(saver.files) - 1:,} more" * (len(saver.files) > 1)
        log.log(NOTICE, "Wrote %s%s", next(iter(saver.files), "nothing: no pictures"), more)
    for error in unreadable[:-1]:
        log.warning("%s", error.message)
    if unreadable:
        raise unreadable[-1]


def _scales(settings: dict[str, Any]) -> bool:
    return settings["mean"] is not None or settings["scale"] is not None


def _sort_paths(
    paths: Sequence[Path], model: Path | None, weights: Path | None
) -> tuple[Run | Path, Path | None, list[Path]]:
    """Tell the run or the net, the weights and the inputs apart, in whatever order they come."""
    models, weights_files, inputs = [model] if model else [], [weights] if weights else [], []
    for path in paths:
        name = path.name.lower()
        if name.endswith((".prototxt", ".pbtxt")) or _is_run(path):
            models.append(path)
        elif name.endswith((".caffemodel", ".caffemodel.h5")):
            weights_files.append(path)
        else:
            inputs.append(path)
    if len(models) > 1 or len(weights_files) > 1:
        raise click.UsageError("Give one run, or one net and its weights.")
    if not inputs:
        raise click.UsageError("Give a picture, a folder, a table or an array to predict on.")
    weights = next(iter(weights_files), None)
    if models:
        return Run.open(models[0]) if models[0].is_dir() else models[0], weights, inputs
    if weights and not _is_run(weights.parent):
        raise click.UsageError(f"Give the net for '{weights}' too, as a .prototxt or with --model.")
    return Run.open(weights.parent) if weights else Run.latest(), weights, inputs


def _is_run(path: Path) -> bool:
    return os.path.isfile(Run(path).net_file)  # noqa: PTH113
