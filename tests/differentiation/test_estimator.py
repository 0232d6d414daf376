"""`estimate_jvp`, against derivatives that are known in closed form."""

import numpy as np

from optest.differentiation import Rounding, estimate_jvp
from tests.support import Base, framework, needs, uniform

STEP = 1e-5


def estimate_unary(function, x, step, **keywords):
    estimate = estimate_jvp(lambda a: {"y": function(a["x"])}, {"x": x}, {"x": step}, **keywords)
    return [field["y"] for field in estimate]


class TestEstimator(Base):
    def test_error_bounds_the_actual_error(self):
        for size in (1, 100, 50_000):
            x, step = uniform(size), STEP * uniform(size, seed=1)
            value, error, is_smooth = estimate_unary(np.sin, x, step)
            self.assertTrue(is_smooth.all())
            self.assertTrue((abs(value - np.cos(x) * step) <= 6 * error + 3e-16).all())
            self.assertLess(error.max(), 1e-14)

    def test_several_tensors_keep_their_names_and_shapes(self):
        primals = {"a": uniform(3, 4), "b": uniform(4, 2, seed=1), "scale": np.asarray(2.0)}
        tangents = {"a": STEP * uniform(3, 4, seed=2)}

        def multiply(inputs):
            product = inputs["scale"] * inputs["a"] @ inputs["b"]
            return {"product": product, "total": product.sum(), "empty": product[:0]}

        value = estimate_jvp(multiply, primals, tangents).value
        expected = 2 * tangents["a"] @ primals["b"]
        np.testing.assert_allclose(value["product"], expected, 1e-7)
        np.testing.assert_allclose(value["total"], expected.sum(), 1e-7)
        self.assertEqual(value["empty"].shape, (0, 2))

    def test_non_differentiable_outputs_are_flagged(self):
        x, step = np.array([-1, 0, 1.0]), np.full(3, STEP)
        value, error, is_smooth = estimate_unary(lambda x: np.maximum(x, 0), x, step)
        self.assertEqual(is_smooth.tolist(), [True, False, True])
        np.testing.assert_allclose([value[1], error[1]], [STEP / 2, STEP / 4])
        with np.errstate(invalid="ignore"):
            self.assertEqual(estimate_unary(np.sqrt, x, step)[2].tolist(), [False, False, True])

    def test_cancellation_noise_is_shared_by_all_outputs(self):
        x = uniform(1000, low=-12, high=-8)
        _, error, is_smooth = estimate_unary(lambda x: 1 + np.tanh(x), x, STEP * x)
        self.assertTrue(is_smooth.all())
        self.assertGreater(error.min(), 1e-17)

    def test_run_counts(self):
        x, calls = uniform(4), []
        for is_coarse, expected in ((False, 4), (True, 2)):
            calls.clear()
            estimate_unary(
                lambda x: calls.append(0) or x, x, STEP * x, outputs={"y": x}, is_coarse=is_coarse
            )
            self.assertEqual(len(calls), expected)

    @needs("torch", "array_api_compat")
    def test_torch_tensors_give_the_results_of_arrays(self):
        torch = framework("torch")

        def function(x):
            return abs(x) * (x + 1e3 - 1e3).clip(min=-1) * (x < 1)

        for size in (100, 50_000):
            x, rounding = uniform(size), Rounding(amplification=1 / STEP)
            expected = estimate_unary(function, x, STEP * x, rounding=rounding)
            tensor = torch.from_numpy(x)
            actual = estimate_unary(function, tensor, STEP * tensor, rounding=rounding)
            for field, expected_field in zip(actual, expected, strict=True):
                self.assertIsInstance(field, torch.Tensor)
                np.testing.assert_allclose(field.numpy(), expected_field, 1e-9)
