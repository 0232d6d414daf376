import numpy as np

from optest import Op
from optest.execution.failures.output import (
    OutputReason,
    StabilityReason,
)
from tests.backends.matchers import match_gradient, match_value
from tests.support import Base, framework, numpy_op, uniform


def truncate_mantissa(x, bits):
    mantissa, exponent = np.frexp(x)
    return np.ldexp(np.round(mantissa * 2**bits) / 2**bits, exponent)


def make_float32_kernel(wrong):
    """A kernel whose float64 run is the plain product."""
    return lambda a, b: wrong(a, b) if a.dtype == np.float32 else a @ b


class TestStability(Base):
    def make_product(self, kernel, low):
        a, b = (uniform(*shape, low=low, high=1, dtype="f") for shape in ((48, 1024), (1024, 40)))
        return numpy_op(make_float32_kernel(kernel), a=a, b=b)

    def test_another_summation_order_passes(self):
        for low in (0, -1):
            suite = self.make_product(
                lambda a, b: np.cumsum(a[:, ::-1, None] * b[::-1], 1)[:, -1], low
            )
            record = self.passes(suite.check_output_stability)
            self.assertEqual({d.against for d in record.differences}, {"repeat", "float64"})
        self.assert_skipped(StabilityReason.NO_GPU, record)

    def test_tf32_and_a_half_accumulator_fail(self):
        for low in (0, -1):
            for kernel in (
                lambda a, b: truncate_mantissa(a, 11) @ truncate_mantissa(b, 11),
                lambda a, b: np.cumsum(a[..., None] * b, 1, np.float16)[:, -1].astype("f"),
            ):
                self.assert_fails(
                    match_value("float64"), self.make_product(kernel, low).check_output_stability
                )

    def test_a_drifting_accumulator_fails(self):
        suite = numpy_op(lambda x: np.cumsum(x)[-1] / len(x), x=np.full(1 << 21, 0.1, "f"))
        self.assert_fails(match_value("float64"), suite.check_output_stability)

    def test_repeats(self):
        rng, x = np.random.default_rng(0), uniform(300, 9, low=0, dtype="f")
        racy = numpy_op(lambda x: x[rng.permutation(300)].sum(0), x=x)
        self.passes(racy.check_output_stability)
        racy.deterministic = True
        self.assert_fails(match_value("repeat"), racy.check_output_stability)
        flaky = numpy_op(lambda x: x[rng.permutation(300)[1:]].sum(0), x=x)
        self.assert_fails(match_value("repeat"), flaky.check_output_stability)

    def test_missing_accuracy_oracle_is_recorded(self):
        record = self.passes(numpy_op(np.sin, x=uniform(9)).check_output_stability)
        self.assert_skipped(StabilityReason.NO_ACCURACY_ORACLE, record, has_one_place=True)

    def test_a_float32_only_kernel_is_compared_with_the_reference(self):
        suite = numpy_op(
            lambda x: np.sin(x.astype("f")) * np.float32(1.001), x=uniform(9, dtype="f")
        )
        record = self.passes(suite.check_output_stability)
        self.assert_skipped(StabilityReason.NO_ACCURACY_ORACLE, record, has_upcast_run=False)
        suite.reference = np.sin
        self.assert_fails(match_value("reference"), suite.check_output_stability)

    def test_matching_reference_does_not_hide_a_wrong_float64_run(self):
        def kernel(x):
            return np.sin(x) if x.itemsize == 4 else np.sin(x) * 1.01

        op = Op(
            lambda x: x.new_tensor(kernel(x.numpy())),
            (uniform(9, dtype="f"),),
            backend=framework("torch").__name__,
            reference=np.sin,
        )
        self.passes(op.check_output)
        self.assert_fails(match_value("float64"), op.check_output_stability)

    def test_overflow_on_both_sides_is_no_pass(self):
        suite = numpy_op(lambda x: x * 1e30, x=uniform(4, low=1, dtype="f"))
        suite.repeat = 20
        self.assert_unverified(OutputReason.NO_FINITE_VALUE, suite.check_output_stability)

    def test_gradients_on_request(self):
        suite = numpy_op(np.sin, lambda x, dy: dy * np.cos(x) * 1.01, x=uniform(9, dtype="f"))
        self.passes(suite.check_output_stability)
        self.assert_fails(match_gradient(), suite.check_output_stability, gradients=True)
