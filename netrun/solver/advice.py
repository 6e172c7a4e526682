"""Warns of training that runs, as it would in Caffe, but is unlikely to learn."""

from __future__ import annotations

import math
from collections import Counter

import numpy as np

from netrun.cell import Cell
from netrun.layers.base import BaseLayer
from netrun.layers.inputs import FeedLayer
from netrun.layers.losses import SMALLEST_FLOAT
from netrun.net import batch_statistics
from netrun.net.assembly import Assembly
from netrun.net.node import Node
from netrun.net.weights import quoted
from netrun.proto.caffe_pb2 import LossParameter

_CLASSIFIERS = ("SoftmaxWithLoss", "MultinomialLogisticLoss", "InfogainLoss", "HingeLoss")
_CEILING = -math.log(SMALLEST_FLOAT)
_LOSS_INTERVAL = 100
_MOST_LABELS = 200_000


class Advisor:
    """Gives each warning at most once. It reads only what a pass has left on the host anyway."""

    def __init__(self, net: Assembly) -> None:
        self._net, self._has_begun = net, False
        losses = [node for node in net.nodes if node.layer.type in _CLASSIFIERS]
        labels = {blob.data_cell for node in losses for blob in node.bottoms[1:2]}
        self._orders = [
            _LabelOrder(node.layer, top.data_cell)
            for node in net.nodes
            if isinstance(node.layer, FeedLayer)
            for top in node.tops
            if top.data_cell in labels and top.count == node.layer.feed.batch_size
        ]
        self._softmaxes = list(filter(_is_mean_softmax_loss, losses))

    def before_training(self, iteration: int) -> None:
        if not self._has_begun:
            self._has_begun = True
            batch_statistics.warn_if_empty(self._net)
            if iteration == 0:
                _warn_of_zero_weights(self._net)

    def after_iteration(self, iteration: int) -> None:
        if self._orders:
            self._orders = [order for order in self._orders if order.watch()]
        if iteration % _LOSS_INTERVAL == 0:
            self._softmaxes = [x for x in self._softmaxes if not _warn_if_saturated(x, iteration)]


class _LabelOrder:
    """Compares how often the label changes with how often it would in shuffled data."""

    def __init__(self, layer: FeedLayer, cell: Cell) -> None:
        self._layer, self._cell = layer, cell
        self._counts: Counter[float] = Counter()
        self._changes, self._last = 0, np.empty(0)

    def watch(self) -> bool:
        """Take in the latest batch. Return whether it takes more to tell."""
        labels, feed = self._cell.read().ravel(), self._layer.feed
        self._changes += int(np.count_nonzero(np.diff(labels, prepend=self._last)))
        self._last = labels[-1:].copy()
        self._counts.update(labels.tolist())
        seen = self._counts.total()
        if_shuffled = seen - sum(count**2 for count in self._counts.values()) / seen
        if if_shuffled < 50:
            return seen < _MOST_LABELS
        run = seen // (self._changes + 1)
        spoils_batches = 5 * self._changes < if_shuffled and feed.batch_size <= 4 * run
        if spoils_batches and feed.batch_size < feed.size:
            self._layer.place.at("name").warn(
                f"the labels of layer `{self._layer.name}` come in runs of about {run:,}, "
                "so a batch holds few classes and the net forgets the others",
                help="set `shuffle: true` beside its `batch_size`",
            )
        return False


def _is_mean_softmax_loss(node: Node) -> bool:
    """Whether the loss is a mean over labels. A sum over pixels may be of any size."""
    param = node.layer.spec.loss_param
    sums = param.normalization in (LossParameter.NONE, LossParameter.BATCH_SIZE)
    legacy_sums = param.HasField("normalize") and not param.normalize
    return (
        node.layer.type == "SoftmaxWithLoss"
        and any(node.loss_weights[:1])
        and not (sums or legacy_sums)
    )


def _warn_if_saturated(node: Node, iteration: int) -> bool:
    loss = float(node.tops[0].data_cell.read().sum())
    if saturated := loss > _CEILING / 2:
        node.layer.place.at("name").warn(
            f"the loss of layer `{node.layer.name}` is {loss:g} at iteration {iteration}. It is "
            f"capped at {_CEILING:g}, which means a probability of 0 for the true class",
            help="the scores are far too large: lower `base_lr`, or scale down data and fillers",
        )
    return saturated


def _warn_of_zero_weights(net: Assembly) -> None:
    loaded = {node.layer for node in net.nodes if node.has_loaded_weights}
    layers = [
        param.layer
        for param in net.params
        if param.number == 0 and param.spec.lr_mult and param.layer not in loaded
        if _takes_weight_filler(param.layer) and not param.blob.data_cell.read().any()
    ]
    if layers:
        layers[0].place.at("name").warn(
            f"the weights of {quoted([layer.name for layer in layers])} start as all zeros, "
            "which passes neither signal nor gradient",
            help='add `weight_filler { type: "xavier" }` beside `num_output`',
        )


def _takes_weight_filler(layer: BaseLayer) -> bool:
    return any(hasattr(block, "weight_filler") for _, block in layer.spec.ListFields())
