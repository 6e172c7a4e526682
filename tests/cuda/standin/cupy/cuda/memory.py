from fake_gpu.memory import MemoryPointer, OutOfMemoryError
