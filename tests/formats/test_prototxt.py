import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from netrun.errors import NetrunError
from netrun.formats import prototxt
from netrun.formats.prototxt import is_solver_file, parse_prototxt, read_prototxt
from netrun.proto.caffe_pb2 import NetParameter, SolverParameter

NET = b"""\
name: "tiny"  # a comment
layer {
  name: "pool"
  top: ["y", "mask"]
  pooling_param {
    pool: AVE
    kernel_size: 2
  }
}
solver { base_lr: 0.5 }
"""
MESSAGE = NetParameter(
    name="tiny",
    layer=[{"name": "pool", "top": ["y", "mask"], "pooling_param": {"pool": 1, "kernel_size": 2}}],
    solver={"base_lr": 0.5},
)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "net.prototxt"


def refusal(text, message_type=NetParameter):
    with pytest.raises(NetrunError) as caught:
        parse_prototxt(text, message_type, name="net")
    return caught.value


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(NET, id="clean"),
        pytest.param(b"\xef\xbb\xbf" + NET, id="bom"),
        pytest.param(NET.replace(b"\n", b"\r\n"), id="crlf"),
        pytest.param(NET.replace(b"\n", b"\r"), id="cr"),
        pytest.param(NET.replace(b"  ", b"\t"), id="tabs"),
        pytest.param(NET.replace(b"a comment", "卷积层".encode("gbk")), id="gbk-comment"),
        pytest.param(NET.replace(b"a comment", "café".encode("latin-1")), id="latin-1-comment"),
        pytest.param(NET.replace(b" {", b": {"), id="colon-before-brace"),
    ],
)
def test_files_as_people_save_them(file, content):
    file.write_bytes(content)
    message, place = read_prototxt(file, NetParameter)
    assert message == MESSAGE
    assert place.file == file
    assert f"{file}:3:" in str(place.at("layer", 0, "name").error("wrong"))


@pytest.mark.parametrize(
    ("text", "column", "message"),
    [
        ('name "a"', 1, "expected `:` or `{` after `name`"),
        ('name = "a"', 1, "expected `:` or `{` after `name`"),
        ("name:", 6, "expected a value for `name`, found the end of the file"),
        ('name:\ninput: "a"', 1, "`name` has no value"),
        ('name: "a', 7, "this string is not closed on its line"),
        ("name: “a”", 7, "expected a value for `name`, found `“`"),
        ("name: data/a", 7, "the value of `name` needs double quotes around it"),
        ("// note", 1, "expected a field name, found `/`"),
        ("layer { } }", 11, "expected a field name, found `}`"),
        ("layer { >", 9, "expected `}`, found `>`"),
        ("input_dim: [1 2]", 15, "expected `,` or `]`, found `2`"),
        ('nam: "a"', 1, "unknown field `nam` in the net"),
        ("layer { bottoms: 1 }", 9, "unknown field `bottoms` in `layer`"),
        ('name: "a" name: "b"', 11, "`name` is given twice in the net"),
        ("state { } state { }", 11, "`state` is given twice in the net"),
        ('name: ["a"]', 1, "`name` takes one value, not a list"),
        ("name { }", 1, "`name` takes a quoted string, not a block"),
        ("name: a", 7, "`name` takes a quoted string"),
        ("state: 3", 8, "`state` takes a block in braces"),
        ("debug_info: yes", 13, "`debug_info` takes `true` or `false`"),
        ("input_dim: [1, 2.0]", 16, "`input_dim` takes a whole number of up to 32 bits"),
        ("layer { loss_weight: one }", 22, "`loss_weight` takes a number"),
        ("layer { lrn_param { local_size: -1 } }", 33, "`local_size` takes a whole number from 0"),
        ("state { phase: VAL }", 16, "invalid value for `phase`"),
        ('name: "\\xff"', 7, "the value of `name` has an invalid escape, or is not UTF-8"),
        ("layer { clip_param { min: 0 } }", 9, "the required field `max` is missing"),
        ('net: "a" base_lr: 1', 1, "`net` describes a solver, not a net"),
    ],
)
def test_a_mistake_is_named_and_located(text, column, message):
    error = refusal(text)
    assert error.message.startswith(message)
    assert f"--> net:1:{column}\n" in str(error)


@pytest.mark.parametrize(
    ("fields", "help"),
    [
        ('botom: "a"', "did you mean `bottom`?"),
        ("conv_param { }", "did you mean `convolution_param`?"),
        ("warp_field_param { }", None),
        ("multibox_loss_param { }", "probably from SSD (weiliu89/caffe)"),
        ('type: "Pooling" stride: 2', "`stride` belongs in `pooling_param { }`"),
        ('stride: 2 type: "Convolution"', "`stride` belongs in `convolution_param { }`"),
        ('relu_param { top: "a" }', "`top` belongs in `layer`, outside `relu_param`"),
        ("blobs_lr: 1", "in a `layer`, write `param { lr_mult: ... }` for each learned blob"),
        ("pooling_param { pool: max }", "did you mean `MAX`?"),
        ("pooling_param { pool: SUM }", "the choices are MAX, AVE, STOCHASTIC"),
        ('pooling_param { pool: "MAX" }', "write `MAX` without quotes"),
        ('loss_weight: "1"', "write it without quotes"),
        ("type: ReLU", 'write `"ReLU"`'),
        ("// note\n", "a comment starts with `#`"),
    ],
)
def test_help_with_a_layer(fields, help):
    assert refusal(f"layer {{ {fields} }}").help == help


@pytest.mark.parametrize(
    ("missing", "block", "position"),
    [
        pytest.param("  }\n", "pooling_param", "5:17", id="inner"),
        pytest.param("\n}", "layer", "2:7", id="outer"),
    ],
)
def test_an_unclosed_block_is_blamed_where_it_opens(missing, block, position):
    error = refusal(NET.decode().replace(missing, ""))
    assert error.message == f"the block `{block}` is never closed"
    assert f"--> net:{position}\n" in str(error)


def test_a_net_is_refused_as_a_solver():
    assert refusal(NET.decode(), SolverParameter).message == "`net` describes a net, not a solver"


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        pytest.param('net: "a" base_lr: 1', True, id="solver"),
        pytest.param('net: "a" bas_lr: 1', True, id="misspelt-solver"),
        pytest.param("net_param { layer { } }", True, id="solver-with-its-net-inside"),
        pytest.param("layer { } solver { base_lr: 1 }", False, id="net-with-its-solver-inside"),
        pytest.param("layer { } base_lr: 1 max_iter: 1", False, id="net-with-stray-settings"),
        pytest.param("", False, id="empty"),
    ],
)
def test_is_solver_file(file, content, expected):
    file.write_text(content)
    assert is_solver_file(file) is expected


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        pytest.param(MESSAGE.SerializeToString(), "it is binary", id="caffemodel"),
        pytest.param(NET.decode().encode("utf-16"), "UTF-16", id="utf-16"),
        pytest.param('name: "卷积"'.encode("gbk"), "is not UTF-8", id="gbk-name"),
    ],
)
def test_files_that_are_not_utf8_text(file, content, complaint):
    file.write_bytes(content)
    with pytest.raises(NetrunError, match=complaint):
        read_prototxt(file, NetParameter)


def test_a_missing_file_gets_a_suggestion(file):
    file.touch()
    with pytest.raises(NetrunError, match="cannot read") as caught:
        read_prototxt(file.with_name("nett.prototxt"), NetParameter)
    assert caught.value.help == f"did you mean `{file}`?"


def test_the_limit_on_size(file, monkeypatch):
    monkeypatch.setattr(prototxt, "MAX_CHARACTERS", 20)
    file.write_bytes(NET)
    with pytest.raises(NetrunError, match="limit of 20 characters"):
        read_prototxt(file, NetParameter)


def test_the_limit_on_nesting():
    def nested(pairs):
        return "solver { net_param { " * pairs + "} } " * pairs

    assert parse_prototxt(nested(32), NetParameter)[0].HasField("solver")
    for pairs in (33, 5000):
        assert refusal(nested(pairs)).message == "blocks are nested more than 64 deep"


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, len(NET)), st.integers(0, 8), st.text("{}<>[]:,;\"'#\\ \n-1.a", max_size=3))
@pytest.mark.filterwarnings("ignore:.*invalid escape sequence")
def test_a_damaged_file_parses_or_gets_a_line_and_column(start, length, inserted):
    text = NET.decode()
    try:
        _, place = parse_prototxt(text[:start] + inserted + text[start + length :], NetParameter)
        error = place.at("name").error("wrong")
    except NetrunError as raised:
        error = raised
    assert "--> <prototxt>" in str(error)
