"""Caffe's best-known traps. docs/safety.md lists them all, with the test of each."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import netrun
from netrun import TEST, TRAIN, NetrunError
from netrun.backends.cpu import executable

from .mutations import new_solver

XAVIER = 'weight_filler { type: "xavier" }'


def dense(name, bottom, outputs, filler=XAVIER):
    return (
        f'layer {{ name: "{name}" type: "InnerProduct" bottom: "{bottom}" top: "{name}" '
        f"inner_product_param {{ num_output: {outputs} {filler} }} }}\n"
    )


def batch_norm(setting):
    return f"""layer {{ name: "norm" type: "BatchNorm" bottom: "x" top: "norm"
                        batch_norm_param {{ {setting} }} }}\n"""


def classifier(model, labels=(0, 1, 2, 3), batch_size=20, shuffle="false", settings=""):
    """Return a solver of a model that makes `scores` from `x`."""
    with h5py.File("set.h5", "w") as file:
        file["x"], file["y"] = np.random.default_rng(0).normal(size=(len(labels), 3)), labels
    Path("sets.txt").write_text("set.h5")
    return new_solver(f"""solver {{ base_lr: 0.01 lr_policy: "fixed" {settings} }}
        layer {{ name: "data" type: "HDF5Data" top: "x" top: "y" hdf5_data_param {{
                 source: "sets.txt" batch_size: {batch_size} shuffle: {shuffle} }} }}
        {model}
        layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "y" }}""")


@pytest.fixture
def warnings(caplog):
    return lambda: [x.getMessage() for x in caplog.records if x.levelname == "WARNING"]


def assert_warned(warnings, pattern):
    """There is one warning, which matches, or none if there is no pattern."""
    assert len(warnings) == bool(pattern), warnings
    assert all(re.search(pattern, text) for text in warnings), warnings


POOL = """layer { name: "pool" type: "Pooling" bottom: "x" top: "small"
                  pooling_param { kernel_size: 2 stride: 2 } }
          layer { name: "relu" type: "ReLU" bottom: "small" top: "small" }\n"""


def test_weights_that_do_not_fit_are_traced_to_the_input(make_net):
    make_net(POOL + dense("fc", "small", 2), x=(1, 1, 4, 4)).save("w")
    with pytest.raises(NetrunError) as caught:
        make_net(POOL + dense("fc", "small", 2), x=(1, 1, 6, 6)).copy_from("w")
    assert "layer `fc` has a param of shape 2x9, but in `w` it is 2x4" in str(caught.value)
    assert (
        "1x1x3x3 comes from the Pooling layer `pool`, given that `x` is 1x1x6x6"
        in caught.value.help
    )
    assert "skip_mismatched" in caught.value.help


def test_branches_that_do_not_join_are_traced_to_their_layers(make_net):
    join = 'layer { name: "sum" type: "Eltwise" bottom: "x" bottom: "small" top: "sum" }'
    with pytest.raises(NetrunError, match="note: 1x1x3x3 comes from the Pooling layer `pool`"):
        make_net(POOL + join, x=(1, 1, 6, 6))


def test_mismatched_layers_can_start_from_their_fillers(warnings):
    body = dense("body", "x", 5)
    trained = classifier(body + dense("scores", "body", 9)).net
    trained.save("w")
    head = dense("scores", "body", 4, "weight_filler { value: 7 }")
    net = classifier(body + head, settings='weights: "w" skip_mismatched_weights: true').net
    assert_array_equal(net.params["body"][0].data, trained.params["body"][0].data)
    assert_array_equal(net.params["scores"][0].data, np.full((4, 5), 7))
    assert_warned(warnings(), "weights of other shapes for `scores`")


def test_skipping_every_layer_is_an_error(make_net):
    make_net(dense("fc", "x", 2), x=(1, 3)).save("w")
    with pytest.raises(NetrunError, match="has a param of shape 5x3"):
        make_net(dense("fc", "x", 5), x=(1, 3)).copy_from("w", skip_mismatched=True)


@pytest.mark.parametrize(("std", "pattern"), [(1, None), (1e4, r"capped at 87\.3365")])
def test_a_saturated_loss(std, pattern, warnings):
    model = dense("scores", "x", 50, f'weight_filler {{ type: "gaussian" std: {std} }}')
    classifier(model).step(101)
    assert_warned(warnings(), pattern)


SORTED = np.repeat([0, 1, 2, 3], 100)


@pytest.mark.parametrize(
    ("labels", "options", "pattern"),
    [
        pytest.param(SORTED, {}, "labels of layer `data` come in runs", id="sorted"),
        pytest.param(SORTED, {"shuffle": "true"}, None, id="shuffled-by-the-layer"),
        pytest.param(SORTED, {"batch_size": 400}, None, id="a-batch-is-the-whole-set"),
        pytest.param(np.arange(400) // 2 % 4, {}, None, id="pairs"),
        pytest.param(np.arange(400) % 25 // 24, {}, None, id="one-class-is-rare"),
    ],
)
def test_labels_in_long_runs(labels, options, pattern, warnings):
    classifier(dense("scores", "x", 4), labels, **options).step(40)
    assert_warned(warnings(), pattern)


@pytest.mark.parametrize(
    ("phase", "setting", "gathered", "pattern"),
    [
        (TEST, "use_global_stats: false", 1, "depends on the rest of its batch"),
        (TEST, "", 0, "stored statistics, but has none"),
        (TRAIN, "use_global_stats: true", 0, "stored statistics, but has none"),
        (TRAIN, "use_global_stats: true", 1, None),
        (TEST, "", 1, None),
        (TRAIN, "", 0, None),
    ],
)
def test_batch_norm_statistics(phase, setting, gathered, pattern, make_net, warnings):
    net = make_net(batch_norm(setting), phase, x=(2, 3))
    net.params["norm"][2].data[...] = gathered
    net.forward()
    net.forward()
    assert_warned(warnings(), pattern)


@pytest.mark.parametrize(
    ("setting", "pattern"), [("", None), ("use_global_stats: true", "but has none")]
)
def test_a_solver_minds_only_statistics_that_it_will_never_gather(setting, pattern, warnings):
    model = batch_norm(setting) + dense("scores", "norm", 4, "weight_filler { value: 0.001 }")
    classifier(model, settings="test_iter: 1 test_interval: 1").step(2)
    assert_warned(warnings(), pattern)


@pytest.mark.parametrize(
    ("supply", "pattern"),
    [
        pytest.param(lambda net: None, "`scores` start as all zeros", id="nothing"),
        pytest.param(lambda net: net.params["scores"][0].data.fill(1), None, id="a-script"),
        pytest.param(lambda net: (net.save("w"), net.copy_from("w")), None, id="a-file-of-zeros"),
    ],
)
def test_weights_without_a_filler(supply, pattern, warnings):
    solver = classifier(dense("scores", "x", 4, filler=""))
    assert not solver.net.params["scores"][0].data.any()
    supply(solver.net)
    solver.step(1)
    solver.step(1)
    assert_warned(warnings(), pattern)


def test_a_list_files_label_keeps_its_fraction_or_is_refused(cli, make_net):
    from PIL import Image

    Image.new("RGB", (2, 2)).save("a.png")
    Path("list.txt").write_text("a.png 1.9\n")
    net = make_net("""layer { name: "data" type: "ImageData" top: "x" top: "y"
                              image_data_param { source: "list.txt" batch_size: 1 } }""")
    assert net.forward()["y"] == np.float32(1.9)
    result = cli("convert_imageset", "./", "list.txt", "db")
    assert (result.exit_code, "HDF5" in result.output) == (1, True)


def test_groups_and_batch_norm_add_no_pass_over_the_data(make_net, monkeypatch):
    monkeypatch.setenv("NETRUN_BACKEND", "compiled")
    plans, compile_program = [], executable.compile_program
    monkeypatch.setattr(
        executable, "compile_program", lambda *x: plans.append(compile_program(*x)) or plans[-1]
    )

    def kernels(channels, rest=""):
        text = f"""layer {{ name: "y" type: "Convolution" bottom: "x" top: "y" convolution_param {{
                   num_output: {channels} group: {channels} kernel_size: 3 }} }}"""
        text += "".join(f'layer {{ type: "{x}" name: "{x}" bottom: "y" top: "y" }}' for x in rest)
        make_net(text, TEST, x=(1, channels, 12, 12)).forward()
        return sum(len(section.launches) for section in plans[-1].sections if not section.is_setup)

    assert kernels(32) == kernels(64) == kernels(64, ["BatchNorm", "Scale", "ReLU"])


def test_the_guide_names_tests_that_exist():
    root = Path(netrun.__file__).parents[1]
    if not (guide := root / "docs/safety.md").exists():
        pytest.skip("the docs are not installed")
    for file, name in re.findall(r"`(\w+/test_\w+\.py)(?:::(\w+))?`", guide.read_text("utf-8")):
        assert name in (root / "tests" / file).read_text("utf-8")
