"""Names the classes of the user's data, and gives the net's last layer an output for each."""

from __future__ import annotations

import unicodedata

import numpy as np

from netrun.data.sets.base import few
from netrun.data.sets.source import as_names, labels_of
from netrun.errors import NetrunError
from netrun.logs import log
from netrun.proto.caffe_pb2 import TEST
from netrun.runs.fitting import Fitting, Head, sized_block

_CLASSIFYING = ("SoftmaxWithLoss", "HingeLoss", "MultinomialLogisticLoss", "InfogainLoss")


def fit_classes(fitting: Fitting) -> None:
    if not (heads := fitting.heads):
        return
    parts = [part for part in (fitting.data.train, fitting.data.test) if part is not None]
    arrays = [labels_of(part, fitting.path) for part in parts]
    if len({(array.dtype.kind == "U", array.shape[1:]) for array in arrays}) > 1:
        raise NetrunError(f"`{fitting.path}` has labels of one kind to train and another to test")
    labels, loss = np.concatenate(arrays), heads[0].loss
    if loss.type in _CLASSIFYING:
        names, outputs = _classes(fitting, labels, heads[0])
        fitting.say(f"There are {outputs:,} classes: {few(names, 10) or f'0 to {outputs - 1}'}.")
        _warn_of_odd_classes(names, len(labels))
    else:
        names = np.unique(labels).tolist() if labels.dtype.kind == "U" else []
        outputs = labels[0].size
        if len(names) > 2:
            raise NetrunError(
                f"layer `{loss.name}` needs numbers, but the labels are {few(names)}",
                help="use a SoftmaxWithLoss, or choose other labels with --label",
            )
    for layer in fitting.data_layers:
        layer.data_param.class_name[:] = names
    for note in dict.fromkeys(_resize(fitting, head, outputs) for head in heads):
        if note:
            fitting.say(note)
    if loss.type in _CLASSIFYING:
        for head in heads:
            _fit_accuracy(fitting, head, outputs)


def _classes(fitting: Fitting, labels: np.ndarray, head: Head) -> tuple[list[str], int]:
    """Return the names and the number of the classes. The labels 0, 1, 2... need no names."""
    given = list(fitting.data.class_names)
    if labels.ndim > 1:
        if labels.ndim > 2 or (np.count_nonzero(labels, axis=1) != 1).any():
            raise _no_classes(fitting, head, f"{labels[0].size} numbers for each record")
        count = labels.shape[1]
        return given if len(given) == count else list(map(str, range(count))), count
    distinct = np.unique(labels)
    names, count = as_names(distinct), len(distinct)
    trained = _trained_outputs(fitting, head) if fitting.scoring else None
    if labels.dtype.kind != "U":
        if (fractions := distinct[distinct % 1 != 0]).size:
            raise _no_classes(fitting, head, f"labels such as {fractions[0]:g}")
        if ignores := head.loss.loss_param.HasField("ignore_label"):
            distinct = distinct[distinct != head.loss.loss_param.ignore_label]
        end = int(distinct.max(initial=0)) + 1
        if distinct.min(initial=0) == 0:
            if end <= len(given):
                return given, len(given)
            if end == count or ignores or (trained and end <= trained != count):
                names, count = [], trained or end
    if count < 2:
        raise NetrunError(
            f"`{fitting.path}` has only one class, `{as_names(labels[:1])[0]}`",
            help="give the folder that holds a folder for each class, or other labels with --label",
        )
    if trained and trained != count:
        raise NetrunError(
            f"`{fitting.path}` has {count:,} classes, but the weights are for {trained:,}",
            help="score a run's folder, which knows its classes by name",
        )
    return names, count


def _warn_of_odd_classes(names: list[str], records: int) -> None:
    if 2 * len(names) > records:
        log.warning("Most classes have a single record. Are these the right labels? See --label.")
    spellings: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if len(plain) > 1 and spellings.setdefault(plain, name) != name:
            log.warning("The labels %s count as two classes.", few([spellings[plain], name]))


def _no_classes(fitting: Fitting, head: Head, what: str) -> NetrunError:
    return NetrunError(
        f"layer `{head.loss.name}` needs classes, but `{fitting.path}` has {what}",
        help="choose other labels with --label, or predict numbers with a EuclideanLoss",
    )


def _trained_outputs(fitting: Fitting, head: Head) -> int | None:
    if head.layer is None or not (shape := fitting.stored_shape(head.layer)):
        return None
    if head.layer.type == "InnerProduct":
        return shape[-1 if head.layer.inner_product_param.transpose else -2]
    return shape[head.layer.type == "Deconvolution"]


def _resize(fitting: Fitting, head: Head, outputs: int) -> str | None:
    """Give the head this many outputs, and say what that took."""
    if (layer := head.layer) is None:
        return None
    block, trained, name = sized_block(layer), _trained_outputs(fitting, head), layer.name
    before, block.num_output = block.num_output, outputs
    if before != outputs:
        del layer.blobs[:]
    if trained not in (None, outputs) and not fitting.scoring:
        layer.name = f"{name}_{outputs}"
        return (
            f"The weights of `{name}` are for {trained:,} outputs, "
            f"so it starts afresh as `{layer.name}`, with {outputs:,}."
        )
    return (
        f"Layer `{name}` gets `num_output: {outputs}`, not {before}." if before != outputs else None
    )


def _fit_accuracy(fitting: Fitting, head: Head, classes: int) -> None:
    accuracies = [layer for layer in head.net.layer if layer.type == "Accuracy"]
    for layer in accuracies:
        if layer.accuracy_param.top_k > classes:
            layer.accuracy_param.top_k = classes
            fitting.say(f"Layer `{layer.name}` gets `top_k: {classes}`, which is always right.")
    if not accuracies and not any("accuracy" in layer.top for layer in head.net.layer):
        loss = head.loss
        added = head.net.layer.add(name="accuracy", type="Accuracy", top=["accuracy"])
        added.bottom[:] = loss.bottom[:2]
        added.include.add(phase=TEST)
        if loss.softmax_param.HasField("axis"):
            added.accuracy_param.axis = loss.softmax_param.axis
        if loss.loss_param.HasField("ignore_label"):
            added.accuracy_param.ignore_label = loss.loss_param.ignore_label
