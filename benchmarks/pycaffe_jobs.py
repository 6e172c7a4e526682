"""Does the usual pycaffe jobs under one module, and compares the results of two such runs.

    python benchmarks/pycaffe_jobs.py run caffe caffe.npz      # in the Python that has BVLC Caffe
    python benchmarks/pycaffe_jobs.py run netrun netrun.npz
    python benchmarks/pycaffe_jobs.py compare caffe.npz netrun.npz

It keeps to Python 3.6, which Caffe's builds use. Weights come from NumPy, because the two fill
them from different random streams.
"""

import argparse
import importlib
import json
import os
import sys
import tempfile
import time
import types
from pathlib import Path

import numpy as np
from PIL import Image

TOLERANCE = 1e-4
"""Of an array's largest value."""

BODY = """
layer { name: "conv1" type: "Convolution" bottom: "data" top: "conv1"
        param { lr_mult: 1 } param { lr_mult: 2 decay_mult: 0 }
        convolution_param { num_output: 8 kernel_size: 5 } }
layer { name: "relu1" type: "ReLU" bottom: "conv1" top: "conv1" }
layer { name: "pool1" type: "Pooling" bottom: "conv1" top: "pool1"
        pooling_param { kernel_size: 3 stride: 2 } }
layer { name: "norm1" type: "LRN" bottom: "pool1" top: "norm1" lrn_param { alpha: 0.1 } }
layer { name: "fc2" type: "InnerProduct" bottom: "norm1" top: "fc2"
        inner_product_param { num_output: 16 } }
layer { name: "relu2" type: "ReLU" bottom: "fc2" top: "fc2" }
layer { name: "fc3" type: "InnerProduct" bottom: "fc2" top: "fc3"
        inner_product_param { num_output: 5 } }
"""
INPUT = 'input: "data" input_shape { dim: 4 dim: 3 dim: 20 dim: 20 }\n'
LABELS = 'input: "label" input_shape { dim: 4 }\n'
DEPLOY = INPUT + BODY + 'layer { name: "prob" type: "Softmax" bottom: "fc3" top: "prob" }'
LOSS = """
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc3" bottom: "label" top: "loss" }
layer { name: "accuracy" type: "Accuracy" bottom: "fc3" bottom: "label" top: "accuracy" }
"""
SOLVER = """
net: "train.prototxt" base_lr: 0.02 momentum: 0.9 weight_decay: 0.001
lr_policy: "step" stepsize: 5 gamma: 0.5 snapshot_prefix: "run"
"""

JOBS = []


def job(function):
    JOBS.append(function)
    return function


def write(name, text):
    Path(name).write_text(text)
    return name


def randomise(net, random):
    for blobs in net.params.values():
        for blob in blobs:
            blob.data[...] = random.randn(*blob.data.shape) / np.sqrt(blob.data[0].size + 10)
    return net


def trained_model(caffe, random):
    randomise(caffe.Net(write("deploy.prototxt", DEPLOY), caffe.TEST), random).save(
        "net.caffemodel"
    )
    return "deploy.prototxt", "net.caffemodel"


def feed(net, random, classes=5):
    net.blobs["data"].data[...] = random.randn(*net.blobs["data"].data.shape)
    net.blobs["label"].data[...] = random.randint(classes, size=4)


def everything(net, prefix=""):
    """Yield the data and the diff of each blob and param."""
    params = [(f"{name}[{n}]", b) for name, bs in net.params.items() for n, b in enumerate(bs)]
    for name, blob in [*net.blobs.items(), *params]:
        yield f"{prefix}{name}.data", blob.data
        yield f"{prefix}{name}.diff", blob.diff


@job
def classification(caffe, random):
    files = trained_model(caffe, random)
    Image.fromarray(random.randint(256, size=(45, 60, 3)).astype("uint8")).save("photo.png")
    image, mean = caffe.io.load_image("photo.png"), np.array([104.0, 117, 123])
    net = caffe.Net(files[0], files[1], caffe.TEST)
    transformer = caffe.io.Transformer({"data": net.blobs["data"].data.shape})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_channel_swap("data", (2, 1, 0))
    transformer.set_raw_scale("data", 255)
    transformer.set_mean("data", mean)
    transformer.set_input_scale("data", 0.05)
    net.blobs["data"].reshape(1, 3, 20, 20)
    net.blobs["data"].data[...] = transformer.preprocess("data", image)
    yield "prob", net.forward()["prob"]
    yield "deprocessed", transformer.deprocess("data", net.blobs["data"].data)
    yield from everything(net)

    classifier = caffe.Classifier(*files, image_dims=(25, 27), mean=mean, raw_scale=255)
    classifier.transformer.set_input_scale("data", 0.05)
    yield "centre", classifier.predict([image, image[:15]], oversample=False)
    crops = caffe.io.oversample([image], (20, 20)).transpose(0, 3, 1, 2)
    yield from classifier.forward_all(blobs=["fc2"], data=crops).items()
    detector = caffe.Detector(*files)
    for n, found in enumerate(detector.detect_windows([("photo.png", [[0, 5, 30, 18]] * 2)])):
        yield f"window{n}", found["prediction"]


@job
def net_surgery(caffe, random):
    deploy, weights = trained_model(caffe, random)
    net = caffe.Net(deploy, caffe.TEST, weights=weights)
    net.forward(data=random.randn(4, 3, 20, 20))
    net.params["conv1"][0].data[0] = np.outer([1, 2, 0, -2, -1], [1, 4, 6, 4, 1]) / 50
    net.params["conv1"][1].data[1] += 1
    yield "before the edit", net.blobs["pool1"].data
    yield "after the edit", net.forward()["prob"]
    net.blobs["fc2"].data[:, :8] = 0
    yield "ablated", net.forward(start="fc3")["prob"]

    text = DEPLOY.replace("InnerProduct", "Convolution").replace("inner_product", "convolution")
    text = text.replace("output: 16", "output: 16 kernel_size: 8").replace('"fc', '"conv-fc')
    text = text.replace("output: 5", "output: 5 kernel_size: 1")
    dense = caffe.Net(write("dense.prototxt", text), caffe.TEST, weights=weights)
    for name in ("fc2", "fc3"):
        dense.params["conv-" + name][0].data.flat = net.params[name][0].data.flat
        dense.params["conv-" + name][1].data[...] = net.params[name][1].data
    dense.save("dense.caffemodel")
    dense = caffe.Net("dense.prototxt", caffe.TEST, weights="dense.caffemodel")
    dense.blobs["data"].reshape(1, 3, 31, 26)
    dense.reshape()
    yield "map", dense.forward(data=random.randn(1, 3, 31, 26))["prob"]


@job
def fine_tuning(caffe, random):
    _, weights = trained_model(caffe, random)
    text = (INPUT + LABELS + BODY + LOSS).replace("fc3", "fc3_new").replace("put: 5", "put: 3")
    write("train.prototxt", text.replace("lr_mult: 1", "lr_mult: 0"))
    solver = caffe.get_solver(write("solver.prototxt", SOLVER + 'type: "Nesterov"'))
    solver.net.copy_from(weights)
    solver.net.params["fc3_new"][0].data[...] = 0.1 * random.randn(3, 16)
    feed(solver.net, random, classes=3)
    solver.step(6)
    solver.snapshot()
    resumed = caffe.get_solver("solver.prototxt")
    resumed.restore("run_iter_6.solverstate")
    feed(resumed.net, random, classes=3)
    resumed.step(6)
    yield from everything(resumed.net)


@job
def training_loop(caffe, random):
    write("train.prototxt", INPUT + LABELS + BODY + LOSS)
    testing = "test_iter: 1 test_interval: 4 clip_gradients: 2"
    solver = caffe.SGDSolver(write("solver.prototxt", SOLVER + testing))
    net, test_net = randomise(solver.net, random), solver.test_nets[0]
    filters, norms = net.params["conv1"][0].data, []
    solver.add_callback(lambda: None, lambda: norms.append(abs(net.params["fc2"][0].diff).sum()))
    for iteration in range(10):
        feed(net, random)
        feed(test_net, random)
        solver.step(1)
        test_net.forward(start="conv1")
        yield f"{iteration}: test", test_net.blobs["fc3"].data
        yield f"{iteration}: filters", filters
        if iteration % 3 == 0:
            yield from everything(net, f"{iteration}: ")
        filters[abs(filters) < 0.02] = 0
    yield "norms", norms


@job
def gradient_ascent(caffe, random):
    _, weights = trained_model(caffe, random)
    net = caffe.Net(write("dream.prototxt", "force_backward: true " + DEPLOY), weights, caffe.TEST)
    source, layer = net.blobs["data"], net.blobs["norm1"]
    for size in (14, 20):
        source.reshape(1, 3, size, size)
        source.data[0] = random.randn(3, size, size)
        for _ in range(4):
            net.forward(end="norm1")
            layer.diff[:] = layer.data
            net.backward(start="norm1")
            source.data[:] += 0.05 / abs(source.diff[0]).mean() * source.diff[0]
        yield f"dream{size}", source.data
    net.forward()
    yield "saliency", net.backward(prob=np.eye(5)[[2]])["data"]
    yield from everything(net)


@job
def net_spec(caffe, random):
    crop = importlib.import_module(caffe.__name__ + ".coord_map").crop
    L, P, n = caffe.layers, caffe.params, caffe.NetSpec()
    n.data, n.label = L.Input(shape=[{"dim": [2, 3, 12, 12]}, {"dim": [2, 1, 12, 12]}], ntop=2)
    n.conv = L.Convolution(n.data, kernel_size=3, pad=3, num_output=4, bias_term=False)
    n.relu = L.ReLU(L.Scale(L.BatchNorm(n.conv, in_place=True), bias_term=True), in_place=True)
    n.pool = L.Pooling(n.relu, kernel_size=2, stride=2, pool=P.Pooling.AVE)
    n.sum = L.Eltwise(n.pool, L.Convolution(n.pool, kernel_size=1, num_output=4))
    n.up = L.Deconvolution(
        n.sum, convolution_param={"kernel_size": 4, "stride": 2, "num_output": 3}
    )
    n.score = crop(n.up, n.data)
    n.loss = L.SoftmaxWithLoss(n.score, n.label, loss_param={"ignore_label": 3})
    net = caffe.Net(write("spec.prototxt", str(n.to_proto())), caffe.TRAIN)
    yield "message", list(n.to_proto().SerializeToString())
    yield "names", list(" ".join([*net._layer_names, *net.blobs, *net.outputs]).encode())
    randomise(net, random)
    net.forward(data=random.randn(2, 3, 12, 12), label=random.randint(4, size=(2, 1, 12, 12)))
    net.backward()
    yield from everything(net)


@job
def python_layers(caffe, random):
    class Batches(caffe.Layer):
        def setup(self, bottom, top):
            self.sizes = json.loads(self.param_str)["sizes"]

        def reshape(self, bottom, top):
            self.images = random.randn(random.choice(self.sizes), 3, 20, 20)
            top[0].reshape(*self.images.shape)
            top[1].reshape(len(self.images), 5)

        def forward(self, bottom, top):
            top[0].data[...] = self.images
            top[1].data[...] = self.images[:, 0, 0, :5]

    class Huber(caffe.Layer):
        def setup(self, bottom, top):
            self.blobs.add_blob(5)

        def reshape(self, bottom, top):
            top[0].reshape(1)

        def forward(self, bottom, top):
            error = bottom[0].data + self.blobs[0].data - bottom[1].data
            self.slope = error.clip(-1, 1) / bottom[0].num
            top[0].data[...] = np.sum(self.slope * (error - error.clip(-1, 1) / 2))

        def backward(self, top, propagate_down, bottom):
            self.blobs[0].diff[...] += self.slope.sum(0)
            for n in np.flatnonzero(list(propagate_down)):
                bottom[int(n)].diff[...] = self.slope * (-1) ** n

    sys.modules["jobs"] = types.SimpleNamespace(Batches=Batches, Huber=Huber)
    source = """layer { name: "data" type: "Python" top: "data" top: "goal"
        python_param { module: "jobs" layer: "Batches" param_str: '{"sizes": [2, 3]}' } }"""
    loss = """layer { name: "loss" type: "Python" bottom: "fc3" bottom: "goal" top: "loss"
        loss_weight: 1 python_param { module: "jobs" layer: "Huber" } }"""
    write("train.prototxt", source + BODY + loss)
    solver = caffe.get_solver(write("solver.prototxt", SOLVER + "iter_size: 2"))
    randomise(solver.net, random)
    solver.step(8)
    yield "the layer's own attribute", solver.net.layers[-1].slope
    yield from everything(solver.net)


def run(module, path):
    os.environ.setdefault("GLOG_minloglevel", "2")
    caffe, home, results = importlib.import_module(module), Path.cwd(), {}
    for function in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            start = time.perf_counter()
            try:
                for name, array in function(caffe, np.random.RandomState(0)):
                    results[f"{function.__name__}/{name}"] = np.array(array, float)
            finally:
                os.chdir(home)
        print(f"{function.__name__:16} {time.perf_counter() - start:6.2f} s")
    np.savez(path, **results)


def difference(expected, found):
    if expected is None or found is None or expected.shape != found.shape:
        return np.inf
    return np.nan_to_num(abs(expected - found).max() / max(abs(expected).max(), 1e-6), nan=np.inf)


def compare(first, second):
    expected, found = dict(np.load(first)), dict(np.load(second))
    errors = {key: difference(expected.get(key), found.get(key)) for key in {*expected, *found}}
    for function in JOBS:
        own = [error for key, error in errors.items() if key.startswith(function.__name__ + "/")]
        print(f"{function.__name__:16} {len(own):4} arrays, largest difference {max(own):.1e}")
    wrong = sorted(key for key, error in errors.items() if error > TOLERANCE)
    for key in wrong:
        print(f"differs by {errors[key]:.1e}: {key}")
    return bool(wrong)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("command", choices=["run", "compare"])
    parser.add_argument("arguments", nargs=2)
    options = parser.parse_args()
    sys.exit({"run": run, "compare": compare}[options.command](*options.arguments))
