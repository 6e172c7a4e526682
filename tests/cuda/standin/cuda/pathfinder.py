from types import SimpleNamespace as _Library

from fake_gpu import cublas_lt as _cublas_lt
from fake_gpu import machine as _machine


class DynamicLibNotFoundError(RuntimeError):
    pass


def load_nvidia_dynamic_lib(libname):
    if libname not in {"cublasLt", "cudart", "cudnn", "nvrtc"} - set(_machine.missing_libraries):
        raise DynamicLibNotFoundError(f'Failure finding "lib{libname}.so"')
    # The other libraries are only ever preloaded, so any file will do for them.
    return _Library(abs_path=_cublas_lt.library_path())
