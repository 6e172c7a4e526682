"""Time every layer type that computes something, in netrun and in Caffe, through pycaffe's API.

    python benchmarks/layers.py [--caffe PATH/TO/CAFFES/PYTHON] [WORD ...]

Each layer is a net of its own, at a small and a large size. The two programs take turns, and each
cell is the median of several rounds. It exits with 1 if netrun is the slower one anywhere.
The worker half of this file also runs on Caffe's Python 3.6.
"""

import argparse
import importlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROUNDS, ROUND_SECONDS = 5, 0.01
# Batch, channels, height and width; and for sequences, steps and features.
SIZES = {
    "small": {"N": 4, "C": 8, "H": 12, "W": 12, "T": 5, "D": 16},
    "large": {"N": 32, "C": 64, "H": 28, "W": 28, "T": 40, "D": 256},
}
IMAGE, ROWS, SEQUENCE, LABELS = "N C H W", "N D", "T N D", "N:D"
CONVOLUTION = "convolution_param {{ num_output: {C} kernel_size: 3 pad: 1 %s }}"
RECURRENT = "recurrent_param {{ num_output: {D} }}"
WITHOUT_SETTINGS = """AbsVal BatchNorm Bias BNLL Dropout ELU Exp Log MVN PReLU ReLU Sigmoid Softmax
    Swish TanH"""

# Name -> (settings, bottoms). A bottom is its sizes, then perhaps ":n" for whole numbers below n.
# A name is the layer's type, then perhaps a word that tells two cases apart.
# fmt: off
CASES = {
    **dict.fromkeys(WITHOUT_SETTINGS.split(), ("", IMAGE)),
    "Accuracy": ("", ROWS, LABELS),
    "ArgMax": ("argmax_param {{ axis: 1 }}", IMAGE),
    "ArgMax top5": ("argmax_param {{ top_k: 5 }}", ROWS),
    "BatchReindex": ("", IMAGE, "N:N"),
    "Clip": ("clip_param {{ min: 0.2 max: 0.8 }}", IMAGE),
    "Concat": ("", IMAGE, IMAGE),
    "ContrastiveLoss": ("", ROWS, ROWS, "N:2"),
    "Convolution": (CONVOLUTION % "", IMAGE),
    "Convolution depthwise": (CONVOLUTION % "group: {C}", IMAGE),
    "Convolution dilated": (CONVOLUTION % "dilation: 2", IMAGE),
    "Convolution strided": (CONVOLUTION % "stride: 2", IMAGE),
    "Convolution 3-D": (CONVOLUTION % "", "2 C 4 H W"),
    "Crop": ("crop_param {{ offset: 1 }}", IMAGE, "N C 10 10"),
    "Deconvolution": (CONVOLUTION % "stride: 2", IMAGE),
    "Eltwise": ("", IMAGE, IMAGE),
    "Eltwise max": ("eltwise_param {{ operation: MAX }}", IMAGE, IMAGE),
    "Eltwise product": ("eltwise_param {{ operation: PROD }}", IMAGE, IMAGE),
    "Embed": ("embed_param {{ input_dim: 1000 num_output: {D} }}", "T N:1000"),
    "EuclideanLoss": ("", IMAGE, IMAGE),
    "Filter": ("", IMAGE, "N:2"),
    "GRU": (RECURRENT, SEQUENCE, "T N:2"),
    "HingeLoss": ("", ROWS, LABELS),
    "Im2col": ("convolution_param {{ kernel_size: 3 }}", IMAGE),
    "InfogainLoss": ("", ROWS, LABELS, "1 1 D D"),
    "InnerProduct": ("inner_product_param {{ num_output: {D} }}", IMAGE),
    "LRN": ("", IMAGE),
    "LRN within": ("lrn_param {{ norm_region: WITHIN_CHANNEL }}", IMAGE),
    "LSTM": (RECURRENT, SEQUENCE, "T N:2"),
    "LSTMUnit": ("top: 'h'", "1 N D", "1 N 4*D", "1 N:2"),
    "MultinomialLogisticLoss": ("", ROWS, LABELS),
    "Pooling": ("pooling_param {{ kernel_size: 3 stride: 2 }}", IMAGE),
    "Pooling average": ("pooling_param {{ pool: AVE kernel_size: 3 stride: 2 }}", IMAGE),
    "Pooling global": ("pooling_param {{ pool: AVE global_pooling: true }}", IMAGE),
    "Power": ("power_param {{ power: 1.5 shift: 1 }}", IMAGE),
    "Reduction": ("reduction_param {{ operation: SUMSQ axis: 1 }}", IMAGE),
    "RNN": (RECURRENT, SEQUENCE, "T N:2"),
    "Scale": ("scale_param {{ bias_term: true }}", IMAGE),
    "SigmoidCrossEntropyLoss": ("", IMAGE, IMAGE),
    "Slice": ("top: 'rest'", IMAGE),
    "SoftmaxWithLoss": ("", IMAGE, "N H W:C"),
    "SpatialConvolution": (CONVOLUTION % "", IMAGE),
    "SpatialSubSampling": ("", IMAGE),
    "Split": ("top: 'copy'", IMAGE),
    "SPP": ("spp_param {{ pyramid_height: 3 }}", IMAGE),
    "TemporalConvolution": ("temporal_convolution_param {{ num_output: {D} }}", SEQUENCE),
    "TemporalMean": ("", SEQUENCE),
    "TemporalSubSampling": ("", SEQUENCE),
    "Threshold": ("", IMAGE),
    "Tile": ("tile_param {{ tiles: 2 }}", IMAGE),
}
# fmt: on
FORWARD_ONLY = {"Accuracy", "ArgMax", "Threshold"}
# Caffe aborts on `force_backward` for these, so a loss weight and a learned bottom stand in for it.
UNFORCED = {"BatchReindex", "Embed", "Filter", "InfogainLoss"}


def build(caffe, name, size):
    """Return a net of one layer, with random inputs and weights."""
    (settings, *bottoms), sizes = CASES[name], SIZES[size]
    random = np.random.RandomState(0)

    def number(text):
        return int(np.prod([sizes.get(factor) or int(factor) for factor in text.split("*")]))

    kind = name.split()[0]
    arrays, lines = {}, [] if kind in UNFORCED else ["force_backward: true"]
    for n, bottom in enumerate(bottoms):
        dims, _, limit = bottom.partition(":")
        shape = [number(dim) for dim in dims.split()]
        values = random.randint(number(limit), size=shape) if limit else random.rand(*shape)
        arrays[f"x{n}"] = values
        if kind in UNFORCED and n == 0 and not limit:
            learned = f"parameter_param {{ shape {{ dim: {shape} }} }}"
            lines.append(f"layer {{ name: 'x0' type: 'Parameter' top: 'x0' {learned} }}")
        else:
            lines.append(f"input: 'x{n}' input_shape {{ dim: {shape} }}")
    wiring = " ".join(f"bottom: '{blob}'" for blob in arrays)
    settings = settings.format(**sizes) + " loss_weight: 1" * (kind in UNFORCED)
    lines.append(f"layer {{ name: 'y' type: '{kind}' {wiring} top: 'y' {settings} }}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "net.prototxt"
        path.write_text("\n".join(lines))
        net = caffe.Net(str(path), caffe.TRAIN)
    for blob, values in arrays.items():
        (net.params[blob][0] if blob in net.params else net.blobs[blob]).data[...] = values
    for blob in net.params.get("y", ()):
        blob.data[...] = 0.01 * random.rand(*blob.data.shape)
    net.forward()
    for blob in net.outputs:
        net.blobs[blob].diff[...] = 1
    return net


def work(module):
    """Answer each line [name, size, pass] with the seconds that the pass takes, or null."""
    answers, sys.stdout = sys.stdout, sys.stderr
    caffe = importlib.import_module(module)
    case = net = None
    for line in sys.stdin:
        name, size, direction = json.loads(line)
        seconds = None
        if name.split()[0] in caffe.layer_type_list():
            if case != (name, size):
                case, net = (name, size), build(caffe, name, size)
            run = getattr(net, direction)
            for _ in range(2):
                net.forward()
                run()
            started, count = time.perf_counter(), 0
            while time.perf_counter() - started < ROUND_SECONDS:
                run()
                count += 1
            seconds = (time.perf_counter() - started) / count
        print(json.dumps(seconds), file=answers, flush=True)


def measure(workers, question):
    """Return each worker's median microseconds."""
    rounds = []
    for _ in range(ROUNDS):
        rounds.append([])
        for worker in workers:
            print(json.dumps(question), file=worker.stdin, flush=True)
            rounds[-1].append(json.loads(worker.stdout.readline()) or math.nan)
            # BLAS threads keep spinning for a while, and would slow the other program.
            time.sleep(0.02)
    return [1e6 * statistics.median(times) for times in np.transpose(rounds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="only the cases whose name holds one of these")
    parser.add_argument("--caffe", help="a Python that can import the real Caffe")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return work(args.worker)
    pythons = {"netrun": sys.executable, **({"caffe": args.caffe} if args.caffe else {})}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {**os.environ, "GLOG_minloglevel": "2"}
    workers = [
        subprocess.Popen([python, __file__, "--worker", module], env=environment, **options)
        for module, python in pythons.items()
    ]
    passes = [(size, direction) for size in SIZES for direction in ("forward", "backward")]
    print(f"{'microseconds (Caffe / netrun)':30}", *(f"{' '.join(p):>18}" for p in passes))
    ratios = []
    for name in sorted(CASES, key=str.lower):
        if args.words and not any(word in name for word in args.words):
            continue
        cells = []
        for size, direction in passes:
            if direction == "backward" and name.split()[0] in FORWARD_ONLY:
                cells.append("")
                continue
            mine, theirs = [*measure(workers, [name, size, direction]), math.nan][:2]
            cells.append(f"{mine:.1f}" + ("" if math.isnan(theirs) else f" ({theirs / mine:.2f}x)"))
            ratios += [] if math.isnan(theirs) else [theirs / mine]
        print(f"{name:30}", *(f"{cell:>18}" for cell in cells), flush=True)
    for worker in workers:
        worker.communicate()
    if ratios:
        mean, slower = statistics.geometric_mean(ratios), sum(ratio < 1 for ratio in ratios)
        print(f"geometric mean {mean:.1f}x, worst {min(ratios):.2f}x")
        print(f"netrun is slower in {slower} of {len(ratios)}")
    return int(min(ratios, default=1) < 1)


if __name__ == "__main__":
    sys.exit(main())
