"""Well-known nets, each stated once and built twice: as a prototxt and as a PyTorch module."""

import numpy as np

RATE, MOMENTUM, DECAY = 0.001, 0.9, 0.0005
SYMBOLS = 65


def lenet(b):
    x = b.images(64, 1, 28)
    for planes in (20, 50):
        x = b.max_pool(b.convolution(x, planes, 5), 2, 2)
    return b.classify(b.relu(b.dense(x, 500)), 10)


def lstm(b, steps=50, batch=32, width=256, layers=1):
    x = b.embedded(steps, batch, 64)
    for _ in range(layers):
        x = b.lstm(x, width)
    return b.classify(x, SYMBOLS, axis=2)


def resnet(b, x, widths, depths, classes, bottleneck):
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        sizes = [(width, 1), (width, 3), (4 * width, 1)] if bottleneck else [(width, 3)] * 2
        for block in range(depth):
            stride = 2 if stage and not block else 1
            branch = b.normalised(x, *sizes[0], stride)
            for size in sizes[1:]:
                branch = b.normalised(b.relu(branch), *size, 1)
            if not block and (stage or bottleneck):
                x = b.normalised(x, sizes[-1][0], 1, stride)
            x = b.relu(b.add(x, branch))
    return b.classify(b.global_mean(x), classes)


def resnet20(b, batch=128):
    x = b.relu(b.normalised(b.images(batch, 3, 32), 16, 3, 1))
    return resnet(b, x, (16, 32, 64), (3, 3, 3), 10, bottleneck=False)


def resnet50(b):
    x = b.max_pool(b.relu(b.normalised(b.images(16, 3, 224), 64, 7, 2)), 3, 2)
    return resnet(b, x, (64, 128, 256, 512), (3, 4, 6, 3), 1000, bottleneck=True)


NETS = {
    "lenet": lenet,
    "lstm-small": lambda b: lstm(b, steps=100, batch=16, width=64, layers=2),
    "lstm": lstm,
    "resnet20": resnet20,
    "resnet50": resnet50,
}


def netrun_solver(net, path):
    """Return the solver of a net, whose prototxt goes to `path`, with its inputs filled."""
    import netrun

    builder = _Prototxt(netrun)
    builder.spec.loss = net(builder)
    settings = f'base_lr: {RATE} lr_policy: "fixed" momentum: {MOMENTUM} weight_decay: {DECAY}'
    path.write_text(f"solver {{ {settings} }}\n{builder.spec.to_proto()}")
    solver = netrun.get_solver(path)
    for name, array in builder.arrays.items():
        solver.net.blobs[name].data[...] = array
    return solver


class _Prototxt:
    def __init__(self, netrun):
        self.layers, self.spec, self.arrays = netrun.layers, netrun.NetSpec(), {}
        self.random, self.filler = np.random.default_rng(0), {"weight_filler": {"type": "msra"}}

    def _input(self, name, array):
        self.arrays[name], self.spec[name] = array, self.layers.Input(shape={"dim": [*array.shape]})
        return self.spec[name]

    def images(self, batch, channels, size):
        return self._input("data", self.random.standard_normal((batch, channels, size, size)))

    def embedded(self, steps, batch, width):
        self._input("cont", np.arange(steps).clip(max=1)[:, None].repeat(batch, 1))
        symbols = self._input("data", self.random.integers(SYMBOLS, size=(steps, batch)))
        settings = {"input_dim": SYMBOLS, "num_output": width, "bias_term": False}
        return self.layers.Embed(symbols, **settings, **self.filler)

    def convolution(self, x, planes, size, **more):
        return self.layers.Convolution(
            x, num_output=planes, kernel_size=size, **more, **self.filler
        )

    def normalised(self, x, planes, size, stride):
        x = self.convolution(x, planes, size, stride=stride, pad=size // 2, bias_term=False)
        x = self.layers.BatchNorm(x, in_place=True)
        return self.layers.Scale(x, bias_term=True, in_place=True)

    def lstm(self, x, width):
        settings = {"num_output": width, **self.filler}
        return self.layers.LSTM(x, self.spec.cont, recurrent_param=settings)

    def dense(self, x, width, axis=1):
        return self.layers.InnerProduct(x, num_output=width, axis=axis, **self.filler)

    def relu(self, x):
        return self.layers.ReLU(x, in_place=True)

    def add(self, x, y):
        return self.layers.Eltwise(x, y)

    def max_pool(self, x, size, stride):
        return self.layers.Pooling(x, kernel_size=size, stride=stride)

    def global_mean(self, x):
        return self.layers.Pooling(x, pool=1, global_pooling=True)

    def classify(self, x, classes, axis=1):
        shape = self.arrays["data"].shape[:axis]
        label = self._input("label", self.random.integers(classes, size=shape))
        scores = self.dense(x, classes, axis)
        return self.layers.SoftmaxWithLoss(scores, label, softmax_param={"axis": axis})


def torch_steps(net, device, channels_last, wrap=lambda model: model):
    """Return a function that trains the net's twin for so many steps, and returns the loss."""
    import torch

    builder = _Torch(torch, device, channels_last)
    loss = net(builder)
    model = torch.nn.ModuleList(builder.modules)
    model.forward = lambda: builder.evaluate(loss)
    sgd = torch.optim.SGD(model.parameters(), RATE, MOMENTUM, weight_decay=DECAY, fused=True)
    model = wrap(model)

    def steps(count):
        for _ in range(count):
            (result := model()).backward()
            sgd.step()
            sgd.zero_grad()
        return result.item()

    return steps


class _Torch:
    """Records each operation, and runs it once to learn the shape of its result."""

    def __init__(self, torch, device, channels_last):
        self.torch, self.nn, self.device = torch, torch.nn, device
        self.format = torch.channels_last if channels_last else torch.contiguous_format
        self.modules, self.operations, self.examples = [], [], []

    def evaluate(self, wanted):
        results = []
        for operation, operands in self.operations:
            results.append(operation(*[results[n] for n in operands]))
        return results[wanted]

    def _record(self, operation, *operands):
        self.operations.append((operation, operands))
        with self.torch.no_grad():
            self.examples.append(operation(*[self.examples[n] for n in operands]))
        return len(self.examples) - 1

    def _own(self, module):
        self.modules.append(module.to(self.device, memory_format=self.format))
        return module

    def _input(self, tensor):
        tensor = tensor.to(self.device)
        return self._record(lambda: tensor)

    def images(self, batch, channels, size):
        images = self.torch.randn(batch, channels, size, size)
        return self._input(images.contiguous(memory_format=self.format))

    def embedded(self, steps, batch, width):
        symbols = self._input(self.torch.randint(SYMBOLS, (steps, batch)))
        return self._record(self._own(self.nn.Embedding(SYMBOLS, width)), symbols)

    def convolution(self, x, planes, size, **more):
        module = self.nn.Conv2d(self.examples[x].shape[1], planes, size, **more)
        return self._record(self._own(module), x)

    def normalised(self, x, planes, size, stride):
        x = self.convolution(x, planes, size, stride=stride, padding=size // 2, bias=False)
        return self._record(self._own(self.nn.BatchNorm2d(planes)), x)

    def lstm(self, x, width):
        module = self._own(self.nn.LSTM(self.examples[x].shape[2], width))
        return self._record(lambda x: module(x)[0], x)

    def dense(self, x, width, axis=1):
        module = self._own(self.nn.Linear(self.examples[x].flatten(axis).shape[-1], width))
        return self._record(lambda x: module(x.flatten(axis)), x)

    def relu(self, x):
        return self._record(self.torch.relu_, x)

    def add(self, x, y):
        return self._record(self.torch.add, x, y)

    def max_pool(self, x, size, stride):
        return self._record(self.nn.MaxPool2d(size, stride, ceil_mode=True), x)

    def global_mean(self, x):
        return self._record(self.nn.AdaptiveAvgPool2d(1), x)

    def classify(self, x, classes, axis=1):
        label = self._input(self.torch.randint(classes, self.examples[0].shape[:axis]).flatten())
        loss = self.nn.functional.cross_entropy
        return self._record(
            lambda x, y: loss(x.flatten(0, -2), y), self.dense(x, classes, axis), label
        )
