"""What must hold on any device. The same tests run on each stand-in, and on CUDA."""

import math
import os
import threading
import unittest
from collections import Counter, defaultdict
from functools import partial
from unittest import mock

import numpy as np

from optest import Dense, Op, backends
from optest.execution.failures.edge import EdgeCaseFailure
from optest.execution.failures.general import DeviceRefusal, GeneralReason
from optest.execution.failures.gradient import GradientFailure
from optest.execution.failures.output import StabilityReason, ValueMismatch
from optest.generators.variant import KINDS
from optest.isolation.crash import Crash, ExitCause
from tests.devices.counting import CallLog
from tests.devices.frameworks import FRAMEWORKS
from tests.support import Base, framework, match_failure, segfault, uniform

X = Dense((8, 64), "float32", 0.25, 0.75)
DEVICE = {"is_corrupted": False}  # stands for a context, which only a new process resets
SEGFAULT = match_failure(Crash, exit__cause=ExitCause.SIGNAL)
STICKY_ERROR = match_failure(Crash, exit__cause=ExitCause.CORRUPTION)


def dot(x, y):
    return (x * y).sum(-1)


def trap_on_negative(fw, x):
    """Acts as a range check in a device's kernel does: once it has fired, nothing runs again."""
    values = fw.get_values(x)
    DEVICE["is_corrupted"] |= values is not None and bool((values < 0).any())
    if DEVICE["is_corrupted"]:
        raise RuntimeError("device-side assert triggered")


class DeviceTests:
    """A subclass names its `backend` and its `place`."""

    @classmethod
    def setUpClass(cls):
        framework(cls.backend)
        if not backends.load(cls.backend).has_place(cls.place):
            raise unittest.SkipTest(f"{cls.backend} has no place {cls.place!r}")
        cls.fw, cls.both = FRAMEWORKS[cls.backend](cls.place), ["cpu", cls.place]

    def make_op(self, function=None, args=(X, X), **more):
        more = {"places": self.both, "modes": ["eager"], **more}
        return Op(function or self.fw.dot, args, backend=self.backend, **more)

    def make_modified_op(self, change, **more):
        """The dot product, whose result passes through `change(y, x)` on the device only."""
        fw = self.fw

        def function(x, y):
            return change(fw.dot(x, y), x) if fw.is_on_device(x) else fw.dot(x, y)

        return self.make_op(function, **more)

    def make_device_only_op(self, change=lambda y: y, **more):
        fw = self.fw

        def function(x, y):
            if not fw.is_on_device(x):
                segfault()  # as a kernel does that is handed the host's pointers
            return change(fw.dot(x, y))

        return self.make_op(function, places=[self.place], **more)

    def assert_passes_on_both(self, check, *args, **keywords):
        record = self.passes(check, *args, **keywords)
        self.assertEqual(list(dict(record.routes)), self.both)
        self.assert_not_skipped(GeneralReason.NO_ISOLATION, record)
        return record


class Comparing(DeviceTests):
    def test_a_right_kernel_passes_every_check(self):
        op = self.make_op(reference=dot)
        record = self.assert_passes_on_both(op.check_output_stability, gradients=True)
        against = {each.against for each in record.differences if each.place == self.place}
        self.assertEqual(against, {"repeat", "cpu", "float64", "reference"})
        self.assertEqual(record.coverage[self.place], {"forward": "pass", "backward": "pass"})
        for check in (op.check_output, op.check_grad):
            self.assert_passes_on_both(check)
        self.assert_passes_on_both(op.check_edge_cases, ["zeros", "size_one"])

    def test_forward_that_is_wrong_only_on_device_fails(self):
        op = self.make_modified_op(lambda y, x: y * 1.001)
        self.assert_fails(
            match_failure(ValueMismatch, route__place=self.place, against="cpu"),
            op.check_output_stability,
        )

    def test_a_backward_that_is_wrong_only_on_device_fails(self):
        op = self.make_modified_op(lambda y, x, fw=self.fw: fw.scale_backward(y, 1.01))
        self.assert_passes_on_both(op.check_output_stability)
        self.assert_fails(
            match_failure(GradientFailure, route__place=self.place, name="x"), op.check_grad
        )

    def test_results_on_the_cpu_are_a_fallback(self):
        op = self.make_modified_op(lambda y, x, fw=self.fw: fw.to(y, "cpu"))
        self.assert_unverified(GeneralReason.FALLBACK_TO_CPU, op.check_output_stability)

    def test_a_cpu_route_that_ends_on_the_device_is_not_the_cpu(self):
        op = self.make_op(lambda x, y, fw=self.fw: fw.dot(fw.to(x, fw.place), fw.to(y, fw.place)))
        self.assert_unverified(GeneralReason.WORK_ON_DEVICE, op.check_output_stability)

    def test_round_trip_to_another_place_is_detected(self):
        fw = self.fw

        def make_round_trip_check(place):
            def function(x, y):
                home = fw.place if fw.is_on_device(x) else "cpu"
                return fw.to(fw.dot(fw.to(x, place), fw.to(y, place)), home)

            return self.make_op(function).check_output_stability

        self.assert_unverified(GeneralReason.WORK_ON_DEVICE, make_round_trip_check(self.place))
        self.assert_unverified(GeneralReason.FALLBACK_TO_CPU, make_round_trip_check("cpu"))

    def test_an_exception_there_for_what_the_cpu_accepts_is_a_fault(self):
        def reject_single_row(y, x):
            if x.shape[0] == 1:
                raise RuntimeError("invalid launch configuration")
            return y

        expected = match_failure(DeviceRefusal, route__place=self.place)
        self.assert_fails(
            expected, self.make_modified_op(reject_single_row).check_edge_cases, "size_one"
        )
        one_row = Dense((1, 64))
        self.assert_fails(
            expected,
            self.make_modified_op(
                reject_single_row, args=(one_row, one_row)
            ).check_output_stability,
        )


class DeviceOnly(DeviceTests):
    def test_kernel_is_compared_with_reference_and_never_run_on_the_cpu(self):
        record = self.passes(self.make_device_only_op(reference=dot).check_all, skip=["edge_cases"])
        self.assertEqual(record.routes, [(self.place, "eager")])
        self.passes(self.make_device_only_op(reference=dot).check_edge_cases, ["signs", "size_one"])
        wrong = self.make_device_only_op(lambda y: y * 1.001, reference=dot)
        self.assert_fails(
            match_failure(ValueMismatch, against="reference"), wrong.check_output_stability
        )

    def test_with_no_oracle_it_is_no_pass(self):
        def require_float32(y):
            if "32" not in str(y.dtype):
                raise TypeError("only float32")
            return y

        self.assert_unverified(
            StabilityReason.ONLY_REPEATABILITY,
            self.make_device_only_op(require_float32).check_output_stability,
        )


class Containing(DeviceTests):
    def test_an_input_that_the_cpu_refuses_is_not_sent_there(self):
        fw, sent = self.fw, self.scratch() / "sent"

        def validate_range(x, y):
            if (values := fw.get_values(x)) is not None and (values < 0).any():
                if fw.is_on_device(x):
                    sent.touch()
                raise ValueError("out of range")
            return fw.dot(x, y)

        self.assert_passes_on_both(self.make_op(validate_range).check_edge_cases, "signs")
        self.enter(mock.patch.dict(os.environ, OPTEST_PLACES=self.place))
        self.passes(self.make_op(validate_range, places=None).check_edge_cases, "signs")
        self.assertFalse(sent.exists())

    def test_a_sticky_error_is_a_finding_and_corrupts_no_later_check(self):
        op = self.make_modified_op(
            lambda y, x, fw=self.fw: trap_on_negative(fw, x) or y, args=(Dense(2, low=1),) * 2
        )
        failure = self.assert_fails(EdgeCaseFailure, op.check_edge_cases, ["signs", "size_one"])
        self.assertEqual(failure.kinds, ("signs",))
        self.assertTrue(STICKY_ERROR(failure.find(Crash)))
        self.assert_passes_on_both(op.check_output_stability)

    def test_a_crash_on_device_is_a_finding(self):
        op = self.make_modified_op(
            lambda y, x: y if x.shape[0] > 1 else segfault(), args=(Dense((2, 1)),) * 2
        )
        crash = self.assert_fails(SEGFAULT, op.check_edge_cases, "size_one")
        self.assertEqual(crash.run.route.place, self.place)

    def test_a_hang_on_device_is_a_finding(self):
        op = self.make_modified_op(lambda y, x: y if x.shape[0] > 1 else threading.Event().wait())
        self.assert_fails(
            match_failure(Crash, exit__cause=ExitCause.TIMEOUT),
            op.check_edge_cases,
            "size_one",
            timeout=0.5,
        )

    def test_a_crash_under_finite_differences_is_a_finding(self):
        fw, ones = self.fw, np.ones((4, 8), "float32")

        def crash_out_of_range(x, y):
            if (values := fw.get_values(x)) is not None and values.max() > 1:
                segfault()
            return fw.dot(x, y)

        op = self.make_op(crash_out_of_range, (ones, Dense((4, 8))), places=[self.place])
        self.assert_fails(SEGFAULT, op.check_grad)


class Timing(DeviceTests):
    def test_each_place_is_timed(self):
        for timer in (self.make_op().timeit_output, self.make_op().timeit_grad):
            measurements = timer(20)
            self.assertEqual(
                [(each.place, each.runs) for each in measurements], [(p, 20) for p in self.both]
            )

    def test_cold_flushes_the_device(self):
        [measurements] = self.make_op(places=[self.place]).timeit_output(2, cold=True)
        self.assertEqual((measurements.cold, measurements.notes), (True, ()))


class EveryDevice(Comparing, DeviceOnly, Containing, Timing, Base):
    pass


class Residency(DeviceTests):
    """For the back ends that keep tensors on the device."""

    def make_logged_op(self, places):
        log = CallLog(self.scratch() / "calls", self.fw)
        reference = {"reference": log.wrap("reference", dot), "reference_backend": self.backend}
        return self.make_op(log.wrap("kernel", dot), places=places, **reference), log

    def get_device(self):
        op, devices = self.make_op(places=[self.place]), []
        op.run_check(lambda context: devices.extend(context.on_each_route(lambda k: k.storage)))
        return devices[0]

    def test_reference_runs_on_device_once_per_input(self):
        op, log = self.make_logged_op([self.place])
        skipped = [kind for kind in KINDS if kind not in ("signs", "size_one", "large")]
        self.passes(op.check_all, skip=skipped)
        references, kernels = log.read_calls("reference"), log.read_calls("kernel")
        self.assertEqual([call for call in references if not call.is_on_device], [])
        # The reference's other inputs are those of finite differences.
        kernel_inputs = {call.checksum for call in kernels} - {None}
        run_counts = Counter(call.checksum for call in references if call.checksum in kernel_inputs)
        self.assertGreater(len(run_counts), 3)
        self.assertEqual(set(run_counts.values()), {1}, run_counts)
        process_ids = defaultdict(set)
        for call in (*kernels, *references):
            process_ids[call.checksum].add(call.process_id)
        process_ids.pop(None, None)
        declared = next(call.checksum for call in kernels if call.checksum is not None)
        self.assertEqual([key for key, ids in process_ids.items() if len(ids) > 1], [declared])

    def test_reference_runs_on_cpu_if_cpu_is_among_places(self):
        op, log = self.make_logged_op([self.place, "cpu"])
        self.enter(mock.patch.dict(os.environ, OPTEST_ISOLATION="off"))
        self.passes(op.check_output_stability)
        self.assertEqual([call.is_on_device for call in log.read_calls("reference")], [False])

    def test_reference_runs_on_cpu_if_known_answer_test_fails(self):
        op, log = self.make_logged_op([self.place])
        device = self.get_device()
        broken = type(device)(device.device)
        broken.is_bitwise_equal = lambda first, second: True
        self.assertTrue(device.is_trusted)
        self.assertFalse(broken.is_trusted)
        self.enter(mock.patch.dict(vars(device), is_trusted=False))
        self.passes(op.check_output)
        self.assertEqual([call.is_on_device for call in log.read_calls("reference")], [False])
        wrong = self.make_device_only_op(lambda y: y * 1.001, reference=dot)
        self.assert_fails(ValueMismatch, wrong.check_output)

    def test_reference_that_raises_on_device_runs_on_cpu(self):
        def compute_on_cpu(x, y, fw=self.fw):
            if fw.is_on_device(x):
                raise RuntimeError("expected a CPU tensor")
            return dot(x, y)

        reference = {"reference": compute_on_cpu, "reference_backend": self.backend}
        self.passes(self.make_device_only_op(**reference).check_output)
        wrong = self.make_device_only_op(lambda y: y * 1.001, **reference)
        self.assert_fails(ValueMismatch, wrong.check_output)

    def test_transfers_are_bounded(self):
        device = self.get_device()
        self.assertTrue(device.is_trusted)
        self.enter(mock.patch.dict(os.environ, OPTEST_ISOLATION="off"))
        upload, download = (
            self.enter(mock.patch.object(device, name, wraps=getattr(device, name)))
            for name in ("upload", "download")
        )
        arrays = [uniform(8, 64, dtype="float32", seed=seed) for seed in range(2)]
        tensors = [self.fw.make_tensor(array, self.place) for array in arrays]
        reference = {"reference": dot, "reference_backend": self.backend}
        for args, upload_count in ((arrays, 2), (tensors, 0)):
            op = self.make_device_only_op(args=tuple(args), **reference)
            for check in (op.check_output, op.check_output_stability):
                upload.reset_mock()
                differences = self.passes(check).differences
                self.assertEqual((upload.call_count, download.call_count), (upload_count, 0))
                self.assertLess(0, max(each.absolute for each in differences))
        wrong = self.make_device_only_op(lambda y: y * 1.001, args=tuple(tensors), **reference)
        self.assert_fails(ValueMismatch, wrong.check_output)

    def test_large_gradients_are_judged_on_the_device(self):
        device, shape = self.get_device(), (160, 64)
        self.enter(mock.patch.dict(os.environ, OPTEST_ISOLATION="off"))
        args = tuple(
            self.fw.make_tensor(uniform(*shape, dtype="float32", seed=seed), self.place)
            for seed in range(2)
        )

        def multiply(x, y):
            return x * y * y

        make_op = partial(
            self.make_op,
            args=args,
            places=[self.place],
            reference=lambda x, y: y * y * x,
            reference_backend=self.backend,
        )
        download = self.enter(mock.patch.object(device, "download", wraps=device.download))
        self.passes(make_op(multiply).check_grad)
        sizes = [math.prod(call.args[0].shape) for call in download.call_args_list]
        self.assertLess(max(sizes, default=0), math.prod(shape))
        library = framework(self.backend)
        detach = library.detach if self.backend == "torch" else library.lax.stop_gradient
        wrong = make_op(lambda x, y: multiply(x + (x - detach(x)) / 1024, y))
        self.assert_fails(GradientFailure, wrong.check_grad)


class TorchDevice(Residency, EveryDevice):
    backend = "torch"

    def test_a_sticky_error_that_fails_even_a_copy_is_a_finding(self):
        torch = framework("torch")

        class CorruptedContext(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, *_, **__):
                raise RuntimeError("device-side assert triggered")

        def trap_permanently(y, x):
            if (x < 0).any():
                CorruptedContext().__enter__()
            return y * 1

        op = self.make_modified_op(trap_permanently)
        self.assert_fails(STICKY_ERROR, op.check_edge_cases, "signs")
        self.assert_passes_on_both(op.check_output_stability)

    def test_lengths_that_must_be_on_the_cpu_stay_there(self):
        def select_leading_rows(x, lengths):
            if not lengths.is_cpu:
                raise RuntimeError("'lengths' should be a 1D CPU int64 tensor")
            return x[: int(lengths.max())] * 2, lengths + 1

        op = self.make_op(select_leading_rows, (X, np.array([5, 3])))
        self.assert_passes_on_both(op.check_output_stability, gradients=True)

    def test_integers_declared_on_the_cpu_beside_device_tensors_stay_there(self):
        x, lengths = (
            self.fw.make_tensor(np.ones(4, "f"), self.place),
            self.fw.make_tensor(np.arange(2), "cpu"),
        )
        op = self.make_op(lambda x, n: x * 2 if n.is_cpu else segfault(), (x, lengths))
        self.assert_passes_on_both(op.check_output_stability)

    def test_every_form_of_cpu_round_trip_is_detected(self):
        torch = framework("torch")

        class BackwardOnCpu(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, dy: (dy.cpu() * 2).to(dy))

        for function in (
            lambda x: (x * 2).cpu().sin().to(x) * 2,
            lambda x: x.new_tensor(np.sin(x.numpy(force=True))),
            lambda x: x.cpu().argsort(),
            lambda x: BackwardOnCpu.apply(x),
        ):
            check = self.make_op(function, (X,)).check_output_stability
            self.assert_unverified(GeneralReason.FALLBACK_TO_CPU, check, gradients=True)

    def test_validation_or_indices_on_cpu_are_no_fallback(self):
        def sort_rows(x):
            assert np.isfinite(x.numpy(force=True)).all()
            return x.gather(-1, x.detach().cpu().argsort().to(x.device)).exp()

        self.assert_passes_on_both(
            self.make_op(sort_rows, (X,)).check_output_stability, gradients=True
        )

    def test_an_operator_that_is_registered_in_a_test_is_protected(self):
        torch = framework("torch")

        @torch.library.custom_op("optest_tests::no_rows", mutates_args=())
        def doubled(x: torch.Tensor) -> torch.Tensor:
            return x * 2 if len(x) > 1 else segfault()

        for function in (doubled, torch.ops.optest_tests.no_rows):
            op = self.make_op(function, (Dense(2),))
            self.assert_fails(SEGFAULT, op.check_edge_cases, "size_one", no_grad_set="x")

    def test_a_shape_on_the_cpu_is_no_fallback(self):
        op = self.make_op(lambda x: framework("torch").tensor(x.shape), (X,))
        self.assert_passes_on_both(op.check_output_stability)

    def test_a_module_is_moved_to_each_place(self):
        linear = framework("torch").nn.Linear(64, 4)
        self.assert_passes_on_both(
            self.make_op(linear, (X,)).check_output_stability, gradients=True
        )

    def test_a_reference_may_hold_tensors_there(self):
        weight = self.fw.make_tensor(np.linspace(1, 2, 64, dtype="f"), self.place)
        more = {"places": [self.place], "reference_backend": "torch"}
        op = self.make_op(lambda x: x * weight, (X,), reference=lambda x: weight * x, **more)
        self.passes(op.check_output)


class JaxDevice(Residency, EveryDevice):
    backend = "jax"

    def test_cpu_round_trip_is_detected_in_a_function_that_cannot_be_traced(self):
        jax = framework("jax")
        cpu = jax.devices("cpu")[0]
        op = self.make_op(lambda x: jax.device_put(jax.device_put(x, cpu) * 2, x.device), (X,))
        self.assert_unverified(GeneralReason.FALLBACK_TO_CPU, op.check_output_stability)

    def test_a_constant_among_the_results_is_no_fallback(self):
        constant = framework("jax").numpy.ones(3)
        self.assert_passes_on_both(
            self.make_op(lambda x: (x * 2, constant), (X,)).check_output_stability
        )

    def test_a_custom_gradient_that_is_defined_in_a_test_is_protected(self):
        doubled = framework("jax").custom_vjp(lambda x: x * 2 if len(x) > 1 else segfault())
        doubled.defvjp(lambda x: (doubled(x), None), lambda _, dy: (dy * 2,))
        self.assert_fails(SEGFAULT, self.make_op(doubled, (Dense(2),)).check_edge_cases, "size_one")

    def test_compiled(self):
        self.assert_passes_on_both(
            self.make_op(modes=["compiled"]).check_output_stability, gradients=True
        )


class PaddleDevice(EveryDevice):
    backend = "paddle"

    def test_a_closed_over_weight_takes_the_cpu_route_to_the_device(self):
        weight = self.fw.make_tensor(np.ones((8, 64), "f"), self.place)
        op = self.make_op(lambda x, fw=self.fw: fw.dot(x, weight), (X,))
        self.assert_unverified(GeneralReason.WORK_ON_DEVICE, op.check_output_stability)
