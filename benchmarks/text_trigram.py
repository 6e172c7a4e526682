"""Compares a text run's held-out loss with that of a trigram model on the same split.

    netrun train configs/char-lstm.prototxt
    python benchmarks/text_trigram.py

It fails unless the run is the better one.
"""

from pathlib import Path

import click
import numpy as np

from netrun import TEST, TRAIN, NetrunError
from netrun.data.holdout import part_for_phase
from netrun.data.text import START, SYMBOLS, read_source
from netrun.runs import Run, read_recipe, score

DISCOUNTS = np.arange(0.05, 1.001, 0.05)


def trigrams(text: bytes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return, for every byte of the text, the two before it and the byte itself."""
    codes = np.frombuffer(2 * START + text, np.uint8)
    return codes[:-2], codes[1:-1], codes[2:]


def interpolated(counts: np.ndarray, totals: np.ndarray, kinds: np.ndarray, lower, discount):
    """Take `discount` from each count that a context has, and share it out as `lower` says."""
    mass = np.maximum(counts - discount, 0) + discount * kinds * lower
    return np.where(totals > 0, mass / np.maximum(totals, 1), lower)


def kneser_ney_losses(train: bytes, test: bytes) -> dict[float, float]:
    """Return the loss of interpolated Kneser-Ney, in nats a byte, for each discount."""
    triples = np.zeros((SYMBOLS,) * 3, np.int32)
    np.add.at(triples, trigrams(train), 1)
    # A lower order counts the different bytes that were seen before it, not its occurrences.
    pairs = (triples > 0).sum(0)
    singles = (pairs > 0).sum(0)
    a, b, c = trigrams(test)
    orders = [
        (counts[(*context, c)], counts.sum(-1)[context], (counts > 0).sum(-1)[context])
        for counts, context in ((singles, ()), (pairs, (b,)), (triples, (a, b)))
    ]
    losses = {}
    for discount in DISCOUNTS:
        probabilities = 1 / SYMBOLS
        for order in orders:
            probabilities = interpolated(*order, probabilities, discount)
        losses[discount] = -np.log(probabilities).mean()
    return losses


def measure(run: Run) -> tuple[float, dict[float, float]]:
    net_file, weights = run.net_file.absolute(), run.find_weights().absolute()
    with run.in_working_directory():
        recipe = read_recipe(net_file)
        params = [x.text_data_param for x in recipe.train.spec.layer if x.type == "TextData"]
        if len(params) != 1 or not params[0].holdout:
            raise NetrunError(f"`{run.folder}` needs one TextData layer, with a `holdout`")
        text = read_source(params[0], recipe.place)
        train, test = (
            text[part_for_phase(len(text), params[0].holdout, phase, "bytes", recipe.place)]
            for phase in (TRAIN, TEST)
        )
        click.echo(f"{len(train):,} bytes to learn from, {len(test):,} held out")
        return score(recipe, [weights])[0].loss, kneser_ney_losses(train, test)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path), required=False, metavar="[RUN]")
def main(folder: Path | None) -> None:
    try:
        loss, losses = measure(Run.open(folder) if folder else Run.latest())
    except NetrunError as error:
        raise click.ClickException(str(error)) from None
    # Choosing the discount on the held-out text itself favours the trigrams.
    discount, best = min(losses.items(), key=lambda pair: pair[1])
    click.echo(f"trigram  {best:.3f} nats a byte (Kneser-Ney, discount {discount:.2f})")
    click.echo(f"net      {loss:.3f} nats a byte")
    if not loss < best:
        raise click.ClickException("the net does not beat the trigram model")


if __name__ == "__main__":
    main()
