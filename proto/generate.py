"""Generate netrun's message classes from caffe.proto.

protoc's own Python module demands a runtime as new as protoc, and registers its messages in the
process-wide pool, where they would clash with a user's caffe_pb2. So only the descriptor and the
type stubs are taken from protoc.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import click
from google.protobuf.descriptor_pb2 import FileDescriptorSet

SCHEMA = Path(__file__).resolve().with_name("caffe.proto")
PACKAGE = SCHEMA.parents[1] / "netrun" / "proto"
BYTES_PER_LINE = 48

HEADER = "# Generated from proto/caffe.proto by proto/generate.py. Do not edit.\n"
MODULE = '''\
"""Caffe's messages, in a descriptor pool of their own."""

from google.protobuf import descriptor_pool as _descriptor_pool
from google.protobuf import message_factory as _message_factory
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper

_pool = _descriptor_pool.DescriptorPool()
DESCRIPTOR = _pool.AddSerializedFile(
{descriptor}
)

for _name, _enum in DESCRIPTOR.enum_types_by_name.items():
    globals()[_name] = _enum_type_wrapper.EnumTypeWrapper(_enum)
    globals().update(globals()[_name].items())

for _name, _message in DESCRIPTOR.message_types_by_name.items():
    globals()[_name] = _message_factory.GetMessageClass(_message)
    globals()[_name].__module__ = __name__  # Where pickle looks for the class.
'''


def generate() -> dict[Path, str]:
    """Return the text that each generated file should have."""
    with tempfile.TemporaryDirectory() as scratch:
        descriptors = Path(scratch, "descriptors")
        outputs = [f"--descriptor_set_out={descriptors}", f"--pyi_out={scratch}"]
        protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={SCHEMA.parent}"]
        subprocess.run([*protoc, *outputs, SCHEMA.name], check=True)
        descriptor = FileDescriptorSet.FromString(descriptors.read_bytes()).file[0]
        stubs = Path(scratch, "caffe_pb2.pyi").read_text(encoding="utf-8")
    module = MODULE.format(descriptor=bytes_literal(descriptor.SerializeToString()))
    return {PACKAGE / "caffe_pb2.py": HEADER + module, PACKAGE / "caffe_pb2.pyi": HEADER + stubs}


def bytes_literal(data: bytes) -> str:
    starts = range(0, len(data), BYTES_PER_LINE)
    return "\n".join(f"    {data[start : start + BYTES_PER_LINE]!r}" for start in starts)


@click.command()
@click.option("--check", is_flag=True, help="Write nothing, and fail if the classes are stale.")
def main(check: bool) -> None:
    """Generate netrun/proto/caffe_pb2.py and its type stubs from proto/caffe.proto."""
    for path, text in generate().items():
        if not check:
            path.write_text(text, encoding="utf-8", newline="\n")
        elif not path.exists() or path.read_text(encoding="utf-8") != text:
            raise click.ClickException(f"{path.name} is stale: run `python proto/generate.py`")


if __name__ == "__main__":
    main()
