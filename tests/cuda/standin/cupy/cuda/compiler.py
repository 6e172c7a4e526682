from fake_gpu.kernels import CompileException
