"""Export every net in some folders, and check the models in ONNX Runtime.

    python benchmarks/export_models.py FOLDER... [--only WORD]
    python benchmarks/export_models.py --configs

NAME.prototxt gets the weights in NAME.caffemodel, or else random ones. A NAME.json may give `edits`
([start, end, text] by byte offset, which turn data layers into inputs) and `stages` (by default
the first that the net names). With a NAME.npz, it also says how its `picture` becomes the `input`,
and which blobs to `compare` with the recorded `out0`, `out1`... `--configs` trains each bundled
config briefly and exports the run.
"""

import argparse
import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import netrun
from netrun.export.exporting import export_net
from netrun.inference import load_model
from netrun.proto.caffe_pb2 import NetState

CONFIGS = Path(__file__).parent.parent / "configs"


def randomize(net):
    """Give the net weights with which values neither vanish nor overflow."""
    random = np.random.default_rng(0)
    for param in net.assembly.params:
        shape = param.blob.shape
        if sum(size > 1 for size in shape) > 1:
            values = random.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:]))
        elif param.layer.type in ("BatchNorm", "BN", "Scale", "Normalize"):
            values = random.uniform(0.5, 1, shape)
        else:
            values = random.uniform(-0.1, 0.1, shape)
        param.blob.data[...] = values


def edited(file, notes, scratch):
    text = file.read_bytes()
    for start, end, new in sorted(notes.get("edits", ()), reverse=True):
        text = text[:start] + new.encode() + text[end:]
    (scratch / file.name).write_bytes(text)
    return scratch / file.name


def deployed(file, notes, scratch):
    weights = [path for path in [file.with_suffix(".caffemodel")] if path.exists()]
    named = re.findall(r'\bstage: "(.*?)"', file.read_text(errors="replace"))
    stages = NetState(stage=notes.get("stages") or named[:1])
    net = load_model(edited(file, notes, scratch), weights, selection=stages).build()
    if not weights:
        randomize(net)
    return net


def export(net, scratch, blobs=()):
    result = export_net(net, scratch / "model.onnx", blobs)
    onnx.checker.check_model(result.model)
    sizes = {size for shape in result.inputs.values() for size in shape}
    batch = "any batch" if "batch" in sizes else "FIXED batch"
    nodes, worst = len(result.model.graph.node), max(result.differences.values())
    return f"{batch}, {nodes} nodes, {worst:.0e} from netrun"


def confident(boxes, floor):
    rows = boxes.reshape(-1, 7)
    rows = rows[rows[:, 2] > floor]
    return rows[np.argsort(-rows[:, 2])]


def check_recorded(file, notes, scratch):
    recorded = np.load(file.with_suffix(".npz"))
    x = (recorded["picture"] - np.reshape(notes["mean"], (-1, 1, 1))) * notes["scale"]
    # The net as it stands, since a recording may hold its loss.
    weights = file.with_suffix(".caffemodel")
    net = netrun.Net(edited(file, notes, scratch), netrun.TEST, weights=weights)
    net.blobs[notes["input"]].reshape(*x.shape)
    feeds = {name: np.zeros(net.blobs[name].shape, np.float32) for name in net.inputs}
    report = export(net, scratch, notes["compare"])
    session = onnxruntime.InferenceSession(scratch / "model.onnx")
    results = session.run(notes["compare"], feeds | {notes["input"]: x.astype(np.float32)})
    worst = 0
    for number, (name, got) in enumerate(zip(notes["compare"], results, strict=True)):
        want = recorded[f"out{number}"]
        if name == notes.get("detections"):
            got, want = (confident(boxes, notes["floor"]) for boxes in (got, want))
        assert got.shape == want.shape, f"`{name}` is {got.shape}, not {want.shape}"
        worst = max(worst, abs(got - want).max() / abs(want).max())
    assert worst <= notes["tolerance"], f"{worst:.1e} from the recording"
    return f"{report}, {worst:.0e} from the recording"


def check_file(file, scratch):
    sidecar = file.with_suffix(".json")
    notes = json.loads(sidecar.read_text()) if sidecar.exists() else {}
    if file.with_suffix(".npz").exists():
        return check_recorded(file, notes, scratch)
    try:
        net = deployed(file, notes, scratch)
    except netrun.NetrunError as error:
        return f"skipped, since it does not build: {error.message.splitlines()[0]}"
    return export(net, scratch)


def check_config(file, scratch):
    # These two come without data of their own.
    source = {"char-lstm": Path(__file__), "cifar10": CONFIGS / "mnist-sample"}.get(file.stem)
    data = ["--data", source.resolve()] if source else []
    for command in (["train", file, *data, "--max-iter", "3"], ["export"]):
        done = subprocess.run(
            [sys.executable, "-m", "netrun", *command], cwd=scratch, capture_output=True, text=True
        )
        assert not done.returncode, done.stderr[-500:]
    return " ".join(done.stdout.split())


def is_net(file):
    return re.search(rb"(?m)^\s*layers?\s*:?\s*\{", file.read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--configs", action="store_true")
    parser.add_argument("--only", default="", metavar="WORD", help="a pattern for the files' names")
    args = parser.parse_args()
    jobs = [(check_file, x) for folder in args.folders for x in sorted(folder.rglob("*.prototxt"))]
    jobs += [
        (check_config, x) for x in sorted(CONFIGS.resolve().glob("*.prototxt")) if args.configs
    ]
    jobs = [(check, x) for check, x in jobs if re.search(args.only, x.stem) and is_net(x)]
    failures = 0
    for check, file in jobs:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                report = check(file, Path(scratch))
            except Exception as error:
                failures += 1
                report = f"FAILED: {type(error).__name__}: {error}"
        print(f"{file.parent.name}/{file.stem}: {report}", flush=True)
    print(f"{len(jobs)} nets, {failures} failed")
    return bool(failures) or not jobs


if __name__ == "__main__":
    sys.exit(main())
