"""check_edge_cases over Paddle's API, from one ordinary declaration each.

Paddle has real faults. Those in `KNOWN`, which docs/paddle-faults.md confirms, are printed and
must be found; any other finding fails.
"""

import numpy as np
import paddle
import paddle.nn.functional as F

import optest
from optest import Dense, Index

X = Dense((4, 6), low=-2, high=2)
POSITIVE = Dense((4, 6), low=0.1, high=0.9)
SQUARE = Dense((3, 3), low=-1, high=1, init=lambda a: a + 3 * np.eye(3))
IMAGE = Dense((2, 4, 6, 6), low=-2, high=2)


def log_softmax(x):
    return x - np.logaddexp.reduce(x, -1, keepdims=True)


def normalize(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def pair_with_numpy(module, names, *inputs, **renamed):
    """Pair functions with NumPy's, under the same name or as `renamed` says."""
    pairs = {name: name for name in names.split()} | renamed
    return {k: (getattr(module, k), getattr(np, v), *inputs) for k, v in pairs.items()}


def pair_along_rows(names):
    return {
        name: (
            lambda x, f=getattr(paddle, name): f(x, 1),
            lambda x, f=getattr(np, name): f(x, 1),
            X,
        )
        for name in names.split()
    }


def list_without_reference(module, names, *inputs):
    return {name: (getattr(module, name), None, *inputs) for name in names.split()}


# name: (Paddle function, NumPy reference or None, input specs...)
APIS = {
    **pair_with_numpy(paddle, "sin cos tan sinh cosh tanh exp expm1 abs square floor ceil sign", X),
    **pair_with_numpy(paddle, "trunc deg2rad rad2deg tril triu", X, atan="arctan", asinh="arcsinh"),
    **pair_with_numpy(paddle, "log log2 log10 log1p sqrt reciprocal", POSITIVE),
    **pair_with_numpy(paddle, "", POSITIVE, asin="arcsin", acos="arccos", atanh="arctanh"),
    **pair_with_numpy(
        paddle, "add subtract multiply maximum minimum fmax fmin hypot logaddexp", X, X
    ),
    **pair_with_numpy(paddle, "equal greater_equal", X, X, atan2="arctan2", less_than="less"),
    **pair_with_numpy(paddle, "divide", POSITIVE, POSITIVE, pow="power"),
    **pair_with_numpy(paddle, "matmul", X, Dense((6, 5), low=-2, high=2)),
    **pair_with_numpy(paddle, "outer dot", Dense(6), Dense(6)),
    **pair_with_numpy(paddle, "kron", Dense((2, 3)), Dense((3, 2))),
    **pair_with_numpy(paddle, "trace diagonal", SQUARE),
    **pair_along_rows("sum mean prod amax amin cumsum cumprod sort argmax"),
    **list_without_reference(paddle, "erf frac stanh", X),
    **list_without_reference(paddle, "rsqrt lgamma digamma logit", POSITIVE),
    **list_without_reference(F, "relu6 gelu elu selu celu mish hardswish hardtanh hardsigmoid", X),
    **list_without_reference(F, "leaky_relu softshrink hardshrink tanhshrink normalize glu", X),
    "relu": (F.relu, lambda x: np.maximum(x, 0), X),
    "sigmoid": (F.sigmoid, sigmoid, X),
    "silu": (F.silu, lambda x: x * sigmoid(x), X),
    "softplus": (F.softplus, lambda x: np.logaddexp(0, x), X),
    "softsign": (F.softsign, lambda x: x / (1 + abs(x)), X),
    "log_sigmoid": (F.log_sigmoid, lambda x: -np.logaddexp(0, -x), X),
    "softmax": (F.softmax, lambda x: np.exp(log_softmax(x)), X),
    "log_softmax": (F.log_softmax, log_softmax, X),
    "logsumexp": (lambda x: paddle.logsumexp(x, 1), lambda x: np.logaddexp.reduce(x, 1), X),
    "var": (lambda x: paddle.var(x, 1), lambda x: x.var(1, ddof=1), X),
    "clip": (lambda x: paddle.clip(x, -1, 1), lambda x: x.clip(-1, 1), X),
    "flip": (lambda x: paddle.flip(x, [0]), lambda x: x[::-1], X),
    "roll": (lambda x: paddle.roll(x, 1, 1), lambda x: np.roll(x, 1, 1), X),
    "tile": (lambda x: paddle.tile(x, [2, 1]), lambda x: np.tile(x, [2, 1]), X),
    "concat": (lambda *xs: paddle.concat(xs), lambda *xs: np.concatenate(xs), X, X),
    "gather": (paddle.gather, lambda x, i: x[i], X, Index(4, 5)),
    "take": (paddle.take, np.take, Dense(7), Index(7, 5, negative=True)),
    "det": (paddle.linalg.det, np.linalg.det, SQUARE),
    "inv": (paddle.linalg.inv, np.linalg.inv, SQUARE),
    "triangular_solve": (
        paddle.linalg.triangular_solve,
        lambda a, b: np.linalg.solve(np.triu(a), b),
        SQUARE,
        Dense((3, 2)),
    ),
    "qr": (lambda x: paddle.linalg.qr(x)[0], None, Dense((2, 3))),
    "mse_loss": (F.mse_loss, lambda x, y: np.mean((x - y) ** 2), X, X),
    "cross_entropy": (
        lambda x, label: F.cross_entropy(x, label, reduction="none").flatten(),
        lambda x, label: -log_softmax(x)[np.arange(len(x)), label],
        X,
        Index(6, 4),
    ),
    "bce_with_logits": (
        lambda x, label: F.binary_cross_entropy_with_logits(x, label, reduction="none"),
        lambda x, label: np.logaddexp(0, x) - x * label,
        X,
        POSITIVE,
    ),
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[1:]), lambda x: normalize(x, 1), X),
    "group_norm": (lambda x: F.group_norm(x, 1), lambda x: normalize(x, (1, 2, 3)), IMAGE),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 2), None, IMAGE),
    "max_pool2d": (lambda x: F.max_pool2d(x, 2), None, IMAGE),
    "conv2d": (F.conv2d, None, IMAGE, Dense((5, 4, 3, 3))),
}

KNOWN = {
    "bce_with_logits": "zeros",
    "celu": "offsets large",
    "conv2d": "size_one empty widths sizes",
    "cross_entropy": "large huge inf",
    "det": "small singular",
    "digamma": "large",
    "equal": "tiny",
    "group_norm": "declared offsets huge",
    "hypot": "huge tiny inf",
    "layer_norm": "huge",
    "log_sigmoid": "inf",
    "log_softmax": "large huge inf",
    "logaddexp": "inf",
    "logsumexp": "inf",
    "normalize": "huge scalars",
    "prod": "zeros",
    "qr": "declared huge tiny",
    "relu": "nan",
    "silu": "large",
    "sqrt": "inf",
    "triangular_solve": "alone",
}


@optest.cases(api=list(APIS))
class TestPaddleApi(optest.OpTest):
    places = ["cpu"]  # where a crash can be contained

    def setUp(self):
        self.python_api, self.reference, *specs = APIS[self.api]
        self.inputs = {f"x{i}": spec for i, spec in enumerate(specs)}

    def test_edge_cases(self):
        expected, actual = set(KNOWN.get(self.api, "").split()), set()
        try:
            self.check_edge_cases()
        except optest.CheckFailure as error:
            actual = set(getattr(error.failure, "kinds", ()))
            if not actual or not actual <= expected:
                raise
            print(error)
        self.assertEqual(actual, expected, "a confirmed fault is no longer found")
