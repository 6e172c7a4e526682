from fake_gpu.arrays import ndarray


def as_strided(x, shape=None, strides=None):
    shape, strides = x.shape if shape is None else shape, x.strides if strides is None else strides
    return ndarray(shape, x.dtype, x.data, tuple(strides))
