"""Looks inside a recurrent layer, which is named `layer`."""

import numpy as np

import netrun
from netrun.compiler.gradient import gradients
from netrun.compiler.graph import walk
from netrun.compiler.primitives import Scan
from netrun.compiler.value import placeholder
from netrun.formats.prototxt import parse_prototxt
from netrun.proto import caffe_pb2


def _graph(net):
    return net.layer_dict["layer"].trace([net.blobs[name].shape for name in net.inputs])


def count_scans(net):
    return sum(isinstance(value.primitive, Scan) for value in walk(_graph(net).tops))


def graph_size(net):
    """Count the values of the forward and the backward pass."""
    graph = _graph(net)
    seeds = [(top, placeholder("diff", top.shape)) for top in graph.tops]
    return len(walk([*graph.tops, *gradients(seeds, [graph.bottoms[0], *graph.weights])]))


def assert_equals_its_subnet(example):
    """Print the layer's subnet, build it as a plain net, and compare the tops and the gradients.

    The example must expose its states, and name all its tops.
    """
    net = example.net()
    results, layer = example.run(net), net.layer_dict["layer"]
    spec, place = parse_prototxt(str(layer.unrolled_net), caffe_pb2.NetParameter)
    spec.force_backward = True
    # A top that the subnet also reads needs a branch of its own to take a diff.
    tops = [*layer.output_blob_names(), *layer.recurrent_output_blob_names()]
    for name, top in zip(example.top_names, tops, strict=True):
        spec.layer.add(name=name, type="Power", bottom=[top], top=[name])
    plain = netrun.Net.from_message(spec, caffe_pb2.NetState(phase=example.phase), place)

    params = [param.blob for param in plain.assembly.params]
    inputs = [plain.blobs[name] for name in plain.inputs]
    sources = [*(net.blobs[name] for name in example.bottom_names), *layer.blobs]
    for blob, source in zip([*inputs, *params], sources, strict=True):
        blob.data[...] = source.data
    plain.forward()
    for name in example.top_names:
        _assert_close(plain.blobs[name].data, results[name], name)
        plain.blobs[name].diff[...] = net.blobs[name].diff
    plain.backward()
    for number, (blob, source) in enumerate(zip([*inputs, *params], sources, strict=True)):
        is_cont = number == 1
        _assert_close(0 if is_cont else blob.diff, source.diff, f"diff {number}")


def _assert_close(expected, actual, name):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, err_msg=name)
