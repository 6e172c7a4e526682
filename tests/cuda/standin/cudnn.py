"""The cuDNN frontend, for graphs of one float32 convolution. See `fake_gpu`."""

from enum import Enum

import numpy as np

from fake_gpu import current_device, machine, require, require_device, to_tf32
from fake_gpu.convolution import convolve, output_shape
from fake_gpu.memory import POISON, bytes_at, floats_at
from fake_gpu.streams import Lifetime, queue_of

if "cudnn" in machine.missing_libraries:
    raise ImportError("libcudnn.so.9: cannot open shared object file")

__version__ = "1.28.0"

data_type = Enum("data_type", "FLOAT")
heur_mode = Enum("heur_mode", "A B FALLBACK")
build_plan_policy = Enum("build_plan_policy", "HEURISTICS_CHOICE ALL")
numerical_note = Enum(
    "numerical_note",
    "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION FFT NONDETERMINISTIC WINOGRAD "
    "WINOGRAD_TILE_4x4 WINOGRAD_TILE_6x6 WINOGRAD_TILE_13x13 STRICT_NAN_PROP",
)

# Each plan's workspace. As with real lists, one uses tensor cores and one cannot be built.
_WORKSPACES = [4096, 1024, 0, 0, 0]
_TENSOR_CORE_PLAN, _UNBUILDABLE_PLAN = 0, 3


class cudnnGraphNotSupportedError(Exception):
    pass


class Handle:
    def __init__(self):
        self.stream, self._device = 0, current_device()


def create_handle():
    return Handle()


def set_stream(handle, stream):
    if not isinstance(handle, Handle) or not isinstance(stream, int):
        raise TypeError("cudnn.set_stream expects a cudnn.Handle and a stream's address")
    handle.stream = stream


def backend_version():
    return 91900


class Tensor:
    def __init__(self, dim=(), stride=None, is_virtual=True):
        self.dim, self.stride, self.is_virtual = list(dim), stride, is_virtual

    def set_output(self, value):
        self.is_virtual = not value
        return self

    def set_dim(self, dim):
        self.dim = list(dim)
        return self

    def set_stride(self, stride):
        self.stride = list(stride)
        return self

    def set_data_type(self, dtype):
        return self


class pygraph:
    def __init__(
        self,
        name="test_graph",
        io_data_type=None,
        intermediate_data_type=None,
        compute_data_type=None,
        handle=None,
    ):
        require(io_data_type is data_type.FLOAT, "the graph's type is not float32")
        require(isinstance(handle, Handle), "the graph has no handle")
        self._handle, self._tensors = handle, None
        self._count, self._barred, self._built, self._chosen = None, set(), set(), None

    def tensor(self, dim, stride=None, data_type=None, *, name=""):
        return Tensor(dim, stride, is_virtual=False)

    def conv_fprop(self, image, weight, **options):
        return self._convolution("y", {"x": image, "w": weight}, **options)

    def conv_dgrad(self, loss, filter, **options):
        return self._convolution("x", {"y": loss, "w": filter}, **options)

    def conv_wgrad(self, image, loss, **options):
        return self._convolution("w", {"x": image, "y": loss}, **options)

    def _convolution(
        self, wanted, given, *, padding, stride, dilation, name="", compute_data_type=None
    ):
        require(not self._tensors, "the stand-in takes one convolution in a graph")
        self._wanted, self._window = wanted, (padding, stride, dilation)
        self._tensors = {name: given.get(name) or Tensor() for name in "xwy"}
        return self._tensors[wanted]

    def validate(self):
        x, w, y = self._tensors.values()
        require(x.dim and w.dim, "the dimensions of a gradient must be given")
        require(len(x.dim) == len(w.dim) in (4, 5), "a convolution has 2 or 3 spatial axes")
        shape = output_shape(x.dim, w.dim, *self._window)
        y.dim = y.dim or shape
        require(y.dim == shape and min(shape) > 0, f"the output is {shape}, not {y.dim}")
        groups, rest = divmod(x.dim[1], w.dim[1])
        require(not rest and w.dim[0] % groups == 0, "the channels make no whole groups")
        require(min(self._window[0]) >= 0, "the padding is negative")
        for tensor in (x, w, y):
            tensor.stride = tensor.stride or list(np.empty(tensor.dim, np.uint8).strides)
            require(len(tensor.stride) == len(tensor.dim), "each dimension needs a stride")
            require(min(tensor.stride) > 0, "strides must be positive")
            require(not tensor.is_virtual, "the result is not marked with set_output(True)")

    build_operation_graph = validate

    def create_execution_plans(self, heuristics=None):
        if self._count is not None:
            raise RuntimeError("create_execution_plans() was already called on this graph")
        self.validate()
        self._count = 0 if machine.no_plans else len(_WORKSPACES)
        self.check_support()

    def deselect_numeric_notes(self, notes):
        if numerical_note.TENSOR_CORE in notes:
            self._barred.add(_TENSOR_CORE_PLAN)
        return self

    def check_support(self):
        if not self._count:
            raise cudnnGraphNotSupportedError("No valid engine configs")

    def get_execution_plan_count(self):
        """Deselected plans keep their places in the list."""
        return self._count or 0

    def build_plans(self, policy=build_plan_policy.HEURISTICS_CHOICE):
        self.check_support()
        usable = sorted(set(range(self._count)) - self._barred - {_UNBUILDABLE_PLAN})
        self._built.update(usable if policy is build_plan_policy.ALL else usable[:1])
        self._chosen = usable[0]

    def build_plan_at_index(self, index):
        self._check_index(index)
        if index == _UNBUILDABLE_PLAN:
            raise cudnnGraphNotSupportedError(f"plan {index} cannot be built")
        self._built.add(index)
        self._chosen = index
        return self

    def _check_index(self, index):
        if not isinstance(index, int) or not 0 <= index < self.get_execution_plan_count():
            raise IndexError(f"plan index {index} out of range")
        if index in self._barred:
            raise ValueError(f"plan {index} is excluded by deselect_engines()/a note filter")

    def get_workspace_size(self):
        return self.get_workspace_size_plan_at_index(self._chosen)

    def get_workspace_size_plan_at_index(self, index):
        self._check_index(index)
        require(index in self._built, f"plan {index} is not built")
        return _WORKSPACES[index]

    def execute(self, tensor_dict, workspace=None, handle=None):
        self.execute_plan_at_index(tensor_dict, workspace, self._chosen, handle)

    def execute_plan_at_index(self, tensor_dict, workspace=None, index=0, handle=None):
        size, handle = self.get_workspace_size_plan_at_index(index), handle or self._handle
        require_device(handle._device, "a cuDNN handle")
        operands = [
            floats_at(_address(tensor_dict[tensor]), tensor.dim, tensor.stride, f"tensor {name}")
            for name, tensor in self._tensors.items()
        ]
        operands += [bytes_at(_address(workspace), size, "the workspace")] if size else []
        views, blocks = zip(*operands, strict=True)
        wanted, window = self._wanted, self._window
        read = to_tf32 if index == _TENSOR_CORE_PLAN else np.asarray

        @np.errstate(all="ignore")
        def work():
            for scratch in views[3:]:
                scratch.fill(POISON)
            result = convolve(wanted, *map(read, views[:3]), *window)
            views["xwy".index(wanted)][...] = machine.plan_result(index, result)

        machine.library_calls += 1
        queue_of(handle.stream).submit(work, [*blocks, Lifetime(self)])


def _address(data):
    if type(data) is not int and not hasattr(data, "__dlpack__"):
        raise TypeError(f"{type(data).__name__} is neither an int nor a DLPack object")
    address = data if type(data) is int else data.data.ptr
    require(address % 16 == 0, "the frontend promises cuDNN addresses that are multiples of 16")
    return address
