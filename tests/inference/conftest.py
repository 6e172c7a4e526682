from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import netrun
from netrun.cli import main

# Its scores are the means of the input's three planes.
COLOURS = """
layer { name: "score" type: "Pooling" bottom: "data" top: "mean"
        pooling_param { pool: AVE global_pooling: true } }
layer { name: "same" type: "Scale" bottom: "mean" top: "score" }
layer { name: "prob" type: "Softmax" bottom: "score" top: "prob" }
"""

# One prior, the middle half of the input, which is found with the scores in its params.
DETECTOR = """
layer { name: "cell" type: "Pooling" bottom: "data" top: "cell"
        pooling_param { pool: AVE global_pooling: true } }
layer { name: "loc" type: "InnerProduct" bottom: "cell" top: "loc"
        inner_product_param { num_output: 4 } }
layer { name: "conf" type: "InnerProduct" bottom: "cell" top: "conf"
        inner_product_param { num_output: 3 }
        blobs { shape { dim: [3, 3] } data: [0, 0, 0, 0, 0, 0, 0, 0, 0] }
        blobs { shape { dim: 3 } data: [0, 0.25, 0.75] } }
layer { name: "priors" type: "PriorBox" bottom: "cell" bottom: "data" top: "priors"
        prior_box_param { min_size: 4 } }
layer { name: "found" type: "DetectionOutput" bottom: "loc" bottom: "conf" bottom: "priors"
        top: "found" detection_output_param { num_classes: 3 keep_top_k: 4 code_type: CENTER_SIZE
        confidence_threshold: 0.1 nms_param { nms_threshold: 0.5 } } }
"""


class Desk:
    """A working directory in which to make models and pictures."""

    colours, detector = COLOURS, DETECTOR

    def model(self, layers=COLOURS, shape=(1, 3, 8, 8)):
        """Write a deploy net and the weights that it starts with."""
        Path("deploy.prototxt").write_text(
            f'input: "data" input_shape {{ dim: {list(shape)} }} {layers}'
        )
        netrun.Net("deploy.prototxt", netrun.TEST).save("weights.caffemodel")
        return "deploy.prototxt", "weights.caffemodel"

    def picture(self, name="photo.png", rgb=(30, 20, 10), size=(8, 8)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((*size, 3), rgb, np.uint8)).save(name)
        return name

    def run(self, line, status=0):
        result = CliRunner().invoke(main, line, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result


@pytest.fixture
def desk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Desk()
