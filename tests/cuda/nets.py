"""Small nets of the kinds that people train, with their inputs, and a way to run on the CPU."""

from contextlib import contextmanager

import numpy as np
import pytest

import netrun
from netrun import NetSpec, params
from netrun import layers as L

FILLER = {"weight_filler": {"type": "xavier"}}


@contextmanager
def on_the_cpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NETRUN_BACKEND", "array")
        netrun.set_mode_cpu()
        yield
    netrun.set_mode_gpu()


def _inputs(net, **shapes):
    for name, shape in shapes.items():
        net[name] = L.Input(shape={"dim": list(shape)})


def lenet(batch=4, planes=(8, 12)):
    net = NetSpec()
    _inputs(net, x=(batch, 1, 16, 16), label=(batch,))
    top = net.x
    for n, count in enumerate(planes):
        net[f"conv{n}"] = L.Convolution(top, num_output=count, kernel_size=3, **FILLER)
        top = L.Pooling(net[f"conv{n}"], pool=params.Pooling.MAX, kernel_size=2, stride=2)
    net.hidden = L.InnerProduct(top, num_output=20, **FILLER)
    net.out = L.InnerProduct(L.Dropout(L.ReLU(net.hidden)), num_output=5, **FILLER)
    net.loss = L.SoftmaxWithLoss(net.out, net.label)
    return str(net.to_proto())


def residual(batch=4, planes=8, size=6):
    net = NetSpec()
    _inputs(net, x=(batch, 3, size, size), label=(batch,))

    def block(x):
        y = L.Convolution(x, num_output=planes, kernel_size=3, pad=1, bias_term=False, **FILLER)
        return L.ReLU(L.Scale(L.BatchNorm(y), bias_term=True))

    first = block(net.x)
    pooled = L.Pooling(L.Eltwise(first, block(block(first))), pool=1, global_pooling=True)
    net.out = L.InnerProduct(pooled, num_output=5, **FILLER)
    net.loss = L.SoftmaxWithLoss(net.out, net.label)
    return str(net.to_proto())


def recurrent(kind="LSTM", steps=6, batch=3, width=16):
    net = NetSpec()
    _inputs(net, symbols=(steps, batch), cont=(steps, batch), label=(steps, batch))
    net.x = L.Embed(net.symbols, input_dim=5, num_output=8, **FILLER)
    net.h = getattr(L, kind)(net.x, net.cont, recurrent_param={"num_output": width, **FILLER})
    net.out = L.InnerProduct(net.h, num_output=5, axis=2, **FILLER)
    net.loss = L.SoftmaxWithLoss(net.out, net.label, softmax_param={"axis": 2})
    return str(net.to_proto())


def make_solver(folder, text, settings="momentum: 0.9"):
    (folder / "net.prototxt").write_text(text)
    (folder / "solver.prototxt").write_text(
        f'net: "{folder / "net.prototxt"}" base_lr: 0.05 lr_policy: "inv" gamma: 0.1 power: 1 '
        f'weight_decay: 0.01 random_seed: 1 snapshot_prefix: "{folder / "net"}" {settings}'
    )
    solver, random = netrun.get_solver(folder / "solver.prototxt"), np.random.default_rng(0)
    for name in solver.net.inputs:
        blob = solver.net.blobs[name]
        whole = random.integers(2 if name == "cont" else 5, size=blob.shape)
        blob.data[...] = random.standard_normal(blob.shape) if name == "x" else whole
    return solver


def weights(solver):
    return np.concatenate([b.data.ravel() for blobs in solver.net.params.values() for b in blobs])
