import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from netrun.data import open_data, open_hdf5, open_image_data, open_windows
from netrun.formats.db import create_database
from netrun.formats.prototxt import read_prototxt
from netrun.proto import caffe_pb2


@pytest.fixture
def write_idx(tmp_path):
    """Write an array as an IDX file of bytes, gzipped if its name says so."""

    def write(name, values):
        array = np.asarray(values, np.uint8)
        content = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
        content += array.tobytes()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)

    return write


@pytest.fixture
def write_image(tmp_path):
    """Write a (channels, height, width) array, grey or BGR, as a PNG, and return its content."""

    def write(name, planes):
        planes = np.asarray(planes, np.uint8)
        pixels = planes[0] if len(planes) == 1 else planes[::-1].transpose(1, 2, 0)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / name, "PNG")
        return (tmp_path / name).read_bytes()

    return write


@pytest.fixture
def write_database(tmp_path):
    """Write Datums, or any bytes, as the database `db`."""

    def write(records, backend="lmdb"):
        with create_database(tmp_path / "db", backend) as writer:
            for number, record in enumerate(records):
                value = record if isinstance(record, bytes) else record.SerializeToString()
                writer.put(b"key%04d" % number, value)

    return write


@pytest.fixture
def parse_layer(tmp_path):
    """Return the layer with these fields, and its place in `net.prototxt`."""

    def parse(fields):
        path = tmp_path / "net.prototxt"
        path.write_text(f"layer {{ {fields} }}")
        net, place = read_prototxt(path, caffe_pb2.NetParameter)
        return net.layer[0], place.at("layer", 0)

    return parse


@pytest.fixture
def open_feed(parse_layer):
    """Open the feed of the data layer with these fields."""

    def open_layer(fields, phase=caffe_pb2.TRAIN):
        layer, place = parse_layer(fields)
        rng = np.random.default_rng(0)
        if layer.type == "HDF5Data":
            return open_hdf5(layer, place, rng)
        if layer.type == "WindowData":
            return open_windows(layer, place, rng)
        return (open_data if layer.type == "Data" else open_image_data)(layer, place, phase, rng)

    return open_layer


@pytest.fixture
def next_batch():
    """Return a feed's next batch in new arrays, with NaN wherever it wrote nothing."""

    def take(feed):
        arrays = [np.full(shape, np.nan, np.float32) for shape in feed.shapes()]
        feed.fill(arrays)
        return arrays

    return take
