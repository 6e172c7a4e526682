"""Damages tiny files at random and uses them. Anything but a result or a NetrunError is a fault.

`python mutations.py KIND FIRST END` tries those seeds in the working directory, and prints a line
before and after each. It is a process of its own so that a crash or a hang names its seed.
"""

import logging
import random
import re
import signal
import sys
import traceback
from pathlib import Path

import numpy as np

import netrun
from netrun.formats.datum import encode_datum
from netrun.formats.db import create_database
from netrun.formats.image import encode_image

MOST_BYTES, MOST_CPU_SECONDS = 4 << 30, 30
# A valid net may take any time, so one with more elements than this is built but not run.
MOST_ELEMENTS = 200_000

SOLVER = """solver { base_lr: 0.01 lr_policy: "step" stepsize: 2 gamma: 0.5 momentum: 0.9
  weight_decay: 0.001 clip_gradients: 10 average_loss: 2 display: 1 max_iter: 2 type: "SGD"
  random_seed: 1 snapshot_prefix: "net" }
"""
DATA = """layer { name: "data" type: "Data" top: "x" top: "y"
  data_param { source: "lmdb" backend: LMDB batch_size: 4 shuffle: true }
  transform_param { crop_size: 5 mirror: true scale: 0.01 mean_value: 100 } }
"""
HEAD = """layer { name: "fit" type: "InnerProduct" bottom: "h" top: "scores"
  param { lr_mult: 1 decay_mult: 1 }
  inner_product_param { num_output: 3 axis: 1 weight_filler { type: "gaussian" std: 0.1 } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "y" top: "loss" }
"""
DROPOUT = 'layer { name: "h" type: "Dropout" bottom: "x" top: "h" }\n'
BODIES = [
    """layer { name: "a" type: "Convolution" bottom: "x" top: "a" convolution_param { num_output: 3
      kernel_size: 3 pad: 1 stride: 1 dilation: 1 group: 3 weight_filler { type: "xavier" } } }
    layer { name: "r" type: "ReLU" bottom: "a" top: "a" relu_param { negative_slope: 0.1 } }
    layer { name: "h" type: "Pooling" bottom: "a" top: "h"
      pooling_param { pool: MAX kernel_size: 3 stride: 2 pad: 1 } }""",
    """layer { name: "a" type: "BatchNorm" bottom: "x" top: "a" batch_norm_param { eps: 0.1 } }
    layer { name: "s" type: "Scale" bottom: "a" top: "a" scale_param { axis: 1 num_axes: 1 } }
    layer { name: "b" type: "LRN" bottom: "a" top: "b" lrn_param { local_size: 3 beta: 0.75 } }
    layer { name: "h" type: "Eltwise" bottom: "b" bottom: "x" top: "h"
      eltwise_param { operation: SUM coeff: 1 coeff: -1 } }""",
    """layer { name: "a" type: "Slice" bottom: "x" top: "a" top: "b"
      slice_param { axis: 1 slice_point: 1 } }
    layer { name: "c" type: "Tile" bottom: "a" top: "c" tile_param { axis: 1 tiles: 2 } }
    layer { name: "d" type: "Concat" bottom: "c" bottom: "b" top: "d" concat_param { axis: 1 } }
    layer { name: "h" type: "Reshape" bottom: "d" top: "h"
      reshape_param { shape { dim: 0 dim: -1 dim: 5 } axis: 0 num_axes: -1 } }""",
    """layer { name: "a" type: "Deconvolution" bottom: "x" top: "a" convolution_param {
      num_output: 3 kernel_size: 2 stride: 2 weight_filler { type: "bilinear" } } }
    layer { name: "b" type: "Crop" bottom: "a" bottom: "x" top: "b"
      crop_param { axis: 2 offset: 1 } }
    layer { name: "h" type: "SPP" bottom: "b" top: "h" spp_param { pyramid_height: 2 } }""",
    """layer { name: "c" type: "DummyData" top: "c"
      dummy_data_param { shape { dim: 4 dim: 3 } data_filler { value: 1 } } }
    layer { name: "e" type: "Embed" bottom: "c" top: "e"
      embed_param { num_output: 2 input_dim: 2 } }
    layer { name: "h" type: "RNN" bottom: "e" bottom: "c" top: "h"
      recurrent_param { num_output: 2 weight_filler { type: "uniform" min: -1 max: 1 } } }""",
    """layer { name: "a" type: "Permute" bottom: "x" top: "a" permute_param { order: 0 order: 2 } }
    layer { name: "b" type: "Interp" bottom: "a" top: "b" interp_param { zoom_factor: 2 } }
    layer { name: "c" type: "Upsample" bottom: "b" top: "c" upsample_param { scale: 2 } }
    layer { name: "h" type: "Reduction" bottom: "c" top: "h" reduction_param { axis: 2 } }
    layer { name: "m" type: "ArgMax" bottom: "h" top: "m" argmax_param { top_k: 2 axis: 1 } }""",
]
NUMBERS = [0, 1, 2, 3, 7, -1, -2, 33, 1000, 2**16, 2**31 - 1, -(2**31), 0.5, 1e38, "nan", "inf"]
STRINGS = ['""', '"."', '"x"', '"\\0"', '"\\377"', '"a/b"', '"{0} %s\\n"', '"Input"', '"LSTM"']
WORDS = [bytes(8), b"\xff" * 8, b"\xff\xff\xff\x7f", b"\0\0\xc0\x7f", b"\x80", b"\x01"]
TOKEN = re.compile(r'"[^"]*"|[-\w.]+|\S')


def damaged_text(text, rng):
    tokens = TOKEN.findall(text)
    for _ in range(rng.choice((1, 1, 2, 3))):
        values = [n + 1 for n, token in enumerate(tokens[:-1]) if token == ":"]
        at, draw = rng.choice(values), rng.random()
        if draw < 0.7 and tokens[at].startswith('"'):
            tokens[at] = rng.choice(STRINGS + [token for token in tokens if token.startswith('"')])
        elif draw < 0.7:
            tokens[at] = str(rng.choice(NUMBERS))
        elif draw < 0.9:
            tokens[at - 2 : at + 1] *= rng.choice((0, 0, 2))
        else:
            tokens[rng.randrange(len(tokens))] = rng.choice(["", *tokens])
    content = " ".join(tokens).encode()
    return damaged_bytes(content, rng) if rng.random() < 0.05 else content


def damaged_bytes(content, rng):
    # Pages are mostly padding, so the damage goes near bytes that say something.
    used, content = np.frombuffer(content, np.uint8).nonzero()[0], bytearray(content)
    for _ in range(rng.choice((1, 1, 2, 8))):
        at, draw = int(rng.choice(used)) + rng.choice((0, 0, 1, 3)), rng.random()
        if draw < 0.9:
            new = rng.randbytes(1) if draw < 0.6 else rng.choice(WORDS)
            content[at : at + len(new)] = new
        elif draw < 0.96:
            content[at : at + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
        else:
            del content[at:]
    return bytes(content)


def write_databases():
    images = np.random.default_rng(0).integers(256, size=(8, 3, 6, 6), dtype=np.uint8)
    for backend in ("lmdb", "leveldb"):
        with create_database(backend, backend) as writer:
            for n, image in enumerate(images):
                forms = [image, image / 1, encode_image(image, "png"), encode_image(image, "jpg")]
                form = forms[n % 4] if backend == "leveldb" or n > 3 else image
                writer.put(b"%d" % n, encode_datum(form, n % 3))


def new_solver(text):
    Path("net.prototxt").write_bytes(text if isinstance(text, bytes) else text.encode())
    return netrun.get_solver("net.prototxt")


def using_damaged(files, use):
    """Return a case that damages one of the files, uses it, and puts it back."""

    def case(rng):
        path = Path(rng.choice(files))
        whole = path.read_bytes()
        path.write_bytes(damaged_bytes(whole, rng))
        try:
            use(path)
        finally:
            path.write_bytes(whole)

    return case


def solver_with_snapshots():
    solver = new_solver(SOLVER + DATA + DROPOUT + HEAD)
    for form in (solver.param.HDF5, solver.param.BINARYPROTO):
        solver.param.snapshot_format = form
        solver.step(1)
        solver.snapshot()
    return solver


def prototxts():
    def case(rng):
        solver = new_solver(damaged_text(SOLVER + DATA + rng.choice(BODIES) + HEAD, rng))
        params = [blob for blobs in solver.net.params.values() for blob in blobs]
        if sum(blob.count for blob in [*solver.net.blobs.values(), *params]) <= MOST_ELEMENTS:
            solver.step(1)

    return case


def caffemodels():
    net = solver_with_snapshots().net
    return using_damaged(["net_iter_1.caffemodel.h5", "net_iter_2.caffemodel"], net.copy_from)


def solver_states():
    solver = solver_with_snapshots()

    def resume(path):
        solver.restore(path)
        solver.step(1)

    return using_damaged(["net_iter_1.solverstate.h5", "net_iter_2.solverstate"], resume)


def databases():
    def read(path):
        backend = path.parent.name
        Path("net.prototxt").write_text(
            DATA.replace("lmdb", backend).replace("LMDB", backend.upper())
        )
        net = netrun.Net("net.prototxt", netrun.TRAIN)
        net.forward()
        net.forward()

    return using_damaged(["lmdb/data.mdb"] * 3 + sorted(Path("leveldb").iterdir()), read)


KINDS = {kind.__name__: kind for kind in (prototxts, caffemodels, solver_states, databases)}


def outcome(case, seed):
    try:
        case(random.Random(seed))
    except netrun.NetrunError:
        return "refused"
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"{error!r:.200} at {frame.filename}:{frame.lineno}"
    return "ran"


def main(kind, first, end):
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    logging.disable()
    write_databases()
    case = KINDS[kind]()
    for seed in range(int(first), int(end)):
        # The signal's default action ends the process even inside native code.
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
        print(seed, end=" ", flush=True)
        print(outcome(case, seed), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
