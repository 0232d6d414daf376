"""PaddlePaddle 2.6 and 3.x."""

from optest.backends.warning_filter import suppress_warnings

with suppress_warnings():  # optest.op_test imports this package without backends.load
    import paddle  # noqa: F401  (first, so that its absence is the error that users see)

    from optest.backends.paddle.backend import PaddleBackend

BACKEND = PaddleBackend()
