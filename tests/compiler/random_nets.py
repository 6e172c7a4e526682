"""Seeded random nets, in sizes on both sides of every vector length."""

import random

import numpy as np

import netrun
from netrun.formats.prototxt import parse_prototxt
from netrun.proto import caffe_pb2

BATCHES = (1, 2, 3, 8, 16, 17, 32, 50)
CHANNELS = (1, 2, 3, 6, 8, 16, 20, 32, 33)


def _image_layer(rng, channels):
    """Return (type, settings) of a layer that takes images."""
    kernel, stride = rng.choice((1, 2, 3, 3, 5)), rng.choice((1, 1, 2, 3))
    window = f"kernel_size: {kernel} stride: {stride} pad: {rng.randrange(kernel)}"
    group = rng.choice([n for n in (1, 1, 1, 2, channels) if channels % n == 0])
    planes = group * rng.choice(CHANNELS if group < 3 else (1, 1, 2))
    filters = f"convolution_param {{ num_output: {planes} group: {group} {window}"
    return rng.choice(
        [
            *[("Convolution", f"{filters} dilation: {rng.choice((1, 1, 1, 2))} }}")] * 4,
            ("Convolution", f"convolution_param {{ num_output: {planes} kernel_size: 3 pad: 1 }}"),
            ("Deconvolution", f"{filters} }}"),
            ("Pooling", f"pooling_param {{ pool: MAX {window} }}"),
            ("Pooling", f"pooling_param {{ pool: AVE {window} }}"),
            ("Pooling", "pooling_param { pool: MAX kernel_size: 2 stride: 2 }"),
            ("Pooling", "pooling_param { pool: AVE global_pooling: true }"),
            ("LRN", f"lrn_param {{ local_size: 3 norm_region: {rng.randrange(2)} }}"),
            ("BatchNorm", "batch_norm_param { eps: 0.1 }"),
        ]
    )


def _any_layer(rng, shape):
    axis = rng.randrange(len(shape))
    return rng.choice(
        [
            ("ReLU", ""),
            ("TanH", ""),
            ("Sigmoid", ""),
            ("PReLU", ""),
            ("Dropout", ""),
            ("Flatten", ""),
            ("Scale", f"scale_param {{ axis: {axis} bias_term: true }}"),
            ("Softmax", f"softmax_param {{ axis: {axis} }}"),
            ("Tile", f"tile_param {{ axis: {axis} tiles: 2 }}"),
            ("InnerProduct", f"inner_product_param {{ num_output: {rng.choice(CHANNELS)} }}"),
            ("InnerProduct", "inner_product_param { num_output: 17 axis: -1 transpose: true }"),
        ]
    )


def _next_layer(rng, net, name):
    blobs = [blob for blob in net.blobs if "split" not in blob and blob != "cont"]
    bottom = blobs[-1] if rng.random() < 0.8 else rng.choice(blobs)
    shape = net.blobs[bottom].shape
    bottoms, tops, draw = [bottom], [name], rng.random()
    other = rng.choice([blob for blob in blobs if net.blobs[blob].shape == shape])
    axis = rng.randrange(len(shape))
    if draw < 0.1:
        kind, settings = "Eltwise", f"eltwise_param {{ operation: {rng.choice(('SUM', 'PROD'))} }}"
        bottoms.append(other)
    elif draw < 0.17:
        kind, settings = "Concat", f"concat_param {{ axis: {axis} }}"
        bottoms.append(other)
    elif draw < 0.22:
        kind = "Slice"
        settings = f"slice_param {{ axis: {axis} slice_point: {rng.randint(1, shape[axis])} }}"
        tops.append(name + "_rest")
    elif draw < 0.7 and "cont" in net.blobs:
        kind = rng.choice(("LSTM", "GRU", "RNN"))
        settings = f"recurrent_param {{ num_output: {rng.choice(CHANNELS)} }}"
        bottoms.append("cont")
    elif draw < 0.7 and len(shape) == 4:
        kind, settings = _image_layer(rng, shape[1])
    else:
        kind, settings = _any_layer(rng, shape)
    wiring = " ".join([*(f'bottom: "{x}"' for x in bottoms), *(f'top: "{x}"' for x in tops)])
    return f'layer {{ name: "{name}" type: "{kind}" {wiring} {settings} }}\n'


def build(text):
    netrun.set_random_seed(1)
    spec, place = parse_prototxt(text, caffe_pb2.NetParameter)
    return netrun.Net.from_message(spec, caffe_pb2.NetState(phase=netrun.TRAIN), place)


def random_net(seed):
    """Return the text of a net of a few layers over images, or over sequences."""
    rng = random.Random(seed)
    shapes = {"x": (rng.choice(BATCHES), rng.choice(CHANNELS), *rng.choices(range(3, 20), k=2))}
    if rng.random() < 0.25:
        steps = (rng.randint(1, 6), rng.choice(BATCHES))
        shapes = {"cont": steps, "x": (*steps, rng.choice(CHANNELS))}
    text = "force_backward: true\n"
    for name, shape in shapes.items():
        text += f'input: "{name}" input_shape {{ dim: {list(shape)} }}\n'
    net, wanted = build(text), rng.randint(2, 6)
    while text.count("layer {") < wanted:
        longer = text + _next_layer(rng, net, f"b{text.count('layer {')}")
        try:
            candidate = build(longer)
        except netrun.NetrunError:
            continue
        if all(0 < blob.count < 600_000 for blob in candidate.blobs.values()):
            net, text = candidate, longer
    return text


def run_passes(text, seed):
    """Return the outputs and all gradients of one pass each way, on random numbers."""
    net, rng = build(text), np.random.default_rng(seed)
    for blobs in net.params.values():
        for blob in blobs:
            fan_in = blob.count / blob.shape[0] if blob.shape else 1
            blob.data[...] = rng.standard_normal(blob.shape) / np.sqrt(fan_in)
    inputs = {name: rng.standard_normal(net.blobs[name].shape) for name in net.inputs}
    if "cont" in inputs:
        inputs["cont"] = inputs["cont"] > -1
    results = {name: x.copy() for name, x in net.forward(**inputs).items()}
    net.backward(**{name: rng.standard_normal(x.shape) for name, x in results.items()})
    results["x.diff"] = net.blobs["x"].diff.copy()
    for name, blobs in net.params.items():
        results.update((f"{name}[{n}].diff", blob.diff.copy()) for n, blob in enumerate(blobs))
    return results
