"""`check_distribution`, and the checks that fall back on it."""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np

from optest import Dense, Op
from optest.comparison.distributions import marginals
from optest.comparison.distributions.bounds import SignificanceLevel
from optest.comparison.distributions.findings import (
    CountKind,
    CountMismatch,
    Dependence,
    IdenticalCalls,
    LagUnit,
    OutlierDraw,
    Position,
    PositionBias,
    Statistic,
)
from optest.comparison.distributions.independence import find_strongest_dependence
from optest.execution.failures.distribution import (
    DistributionMismatch,
    DistributionReason,
    MissingSamplerOutput,
)
from tests.support import Base, framework, match_failure, needs

SHAPE = (64, 128)
NORMAL = SimpleNamespace(cdf=lambda x: (1 + math.erf(x / 2**0.5)) / 2)


def make_bernoulli(p):
    return SimpleNamespace(cdf=lambda x: np.where(x < 0, 0, np.where(x < 1, 1 - p, 1)))


def draw_normal(shape=SHAPE):
    return np.random.standard_normal(shape).astype("float32")


def draw_normal_from_bytes():
    radius, angle = ((np.random.randint(256, size=SHAPE) + 0.5) / 256 for _ in range(2))
    return np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)


def draw_with_shared_radius():
    return np.sqrt(2 * np.random.exponential(size=(64, 64, 1))) * np.cos(
        2 * np.pi * np.random.random((64, 64, 2))
    )


def draw_with_constant_last_element():
    draws = draw_normal()
    draws[-1, -1] = 0.1
    return draws


def is_at_last_element(failure):
    is_positional = isinstance(failure, (CountMismatch, PositionBias))
    return is_positional and failure.position == Position((63, 127))


def make_sampler_op(draw):
    return Op(lambda x: draw(), (Dense(1),))


def make_dropout(rate):
    return lambda x: np.where(np.random.random(x.shape) < rate, 0, x / 0.7).astype(x.dtype)


class TestFaults(Base):
    def test_each_fault_is_found_against_cdf_and_sampler(self):
        fixed, stream = draw_normal(), draw_normal(1 << 22)
        calls = iter(range(10**9))
        wrong = {
            "3% too wide": (lambda: 1.03 * draw_normal(), CountMismatch),
            "no tails": (lambda: draw_normal().clip(-3.5, 3.5), CountMismatch),
            "8-bit uniforms": (draw_normal_from_bytes, CountMismatch),
            "repeated rows": (
                lambda: np.tile(draw_normal((16, 128)), (4, 1)),
                match_failure(Dependence, lag=16, unit=LagUnit.ROWS),
            ),
            "a short period": (
                lambda: np.resize(draw_normal(1000), SHAPE),
                match_failure(Dependence, lag=1000, unit=LagUnit.ELEMENTS),
            ),
            "one radius for two": (
                lambda: draw_with_shared_radius().reshape(SHAPE),
                match_failure(Dependence, statistic=Statistic.MAGNITUDE, unit=LagUnit.ELEMENTS),
            ),
            "never advanced": (lambda: fixed, IdenticalCalls),
            "advanced too little": (
                lambda: stream[4 * next(calls) :][:8192].reshape(SHAPE),
                match_failure(Dependence, lag=4, unit=LagUnit.SHIFT_BETWEEN_CALLS),
            ),
            "constant element": (draw_with_constant_last_element, is_at_last_element),
        }
        for name, (draw, finding) in wrong.items():
            for expected in (NORMAL, lambda x: draw_normal()):
                with self.subTest(name, expected=expected):
                    self.assert_fails(finding, make_sampler_op(draw).check_distribution, expected)

    def test_rate_error_of_3_percent_fails(self):
        for expected in (make_bernoulli(0.3), lambda x: np.random.binomial(1, 0.3, SHAPE)):
            self.passes(
                make_sampler_op(lambda: np.random.random(SHAPE) < 0.3).check_distribution, expected
            )
            wrong = make_sampler_op(lambda: np.random.random(SHAPE) < 0.309)
            self.assert_fails(CountMismatch, wrong.check_distribution, expected)

    def test_cdf_with_per_element_parameters(self):
        rates = np.random.default_rng(0).random((8, 64))
        self.passes(
            make_sampler_op(lambda: np.random.random(rates.shape) < rates).check_distribution,
            make_bernoulli(rates),
        )
        wrong = make_sampler_op(lambda: np.random.random(rates.shape) < rates[::-1])
        self.assert_fails(CountMismatch, wrong.check_distribution, make_bernoulli(rates))

    def test_dependence_must_match_expected_sampler(self):
        def draw_constant_rows(x):
            return np.repeat(draw_normal((64, 1)), 128, 1)

        self.passes(Op(draw_constant_rows, (Dense(1),)).check_distribution, draw_constant_rows)
        self.assert_fails(
            match_failure(Dependence, is_missing=True),
            make_sampler_op(draw_normal).check_distribution,
            draw_constant_rows,
        )

    def test_one_outlier_in_30000_draws_fails(self):
        def make_op_with_outliers(value):
            return make_sampler_op(
                lambda: np.where(np.random.random(SHAPE) < 1 / 30_000, value, draw_normal())
            )

        self.assert_fails(
            match_failure(CountMismatch, count_kind=CountKind.INFINITE_DRAWS),
            make_op_with_outliers(np.inf).check_distribution,
            NORMAL,
        )
        self.assert_fails(
            match_failure(OutlierDraw, value=-15),
            make_op_with_outliers(-15.0).check_distribution,
            NORMAL,
        )
        self.assert_fails(
            match_failure(CountMismatch, count_kind=CountKind.NONFINITE_CALLS),
            make_op_with_outliers(np.nan).check_distribution,
            lambda x: draw_normal(),
        )

    def test_sampling_with_replacement_differs_from_permutation(self):
        for values in (np.arange(200), draw_normal(200)):
            permute = partial(np.random.permutation, values)
            self.passes(make_sampler_op(permute).check_distribution, lambda x, draw=permute: draw())
            wrong = make_sampler_op(partial(np.random.choice, values, 200))
            self.assert_fails(
                match_failure(CountMismatch, count_kind=CountKind.DISTINCT_VALUES),
                wrong.check_distribution,
                lambda x, draw=permute: draw(),
            )

    def test_small_sample_records_its_resolution(self):
        record = self.passes(make_sampler_op(lambda: draw_normal(1)).check_distribution, NORMAL)
        skip = self.assert_skipped(DistributionReason.TOO_FEW_DRAWS, record)
        self.assertGreater(skip.values["resolution"], 0.03)

    def test_result_of_varying_shape_is_unverified(self):
        op = make_sampler_op(lambda: draw_normal(np.random.randint(1, 100)))
        self.assert_unverified(DistributionReason.VARYING_SHAPE, op.check_distribution, NORMAL)

    def test_empty_result_is_unverified(self):
        op = make_sampler_op(lambda: draw_normal(0))
        self.assert_unverified(DistributionReason.NO_DRAWS, op.check_distribution, NORMAL)

    def test_cdf_skips_results_after_the_first(self):
        op = make_sampler_op(lambda: (draw_normal(), draw_normal()))
        record = self.passes(op.check_distribution, NORMAL)
        self.assert_skipped(DistributionReason.NO_CDF_FOR_OUTPUT, record)

    def test_expected_sampler_must_have_the_same_shape(self):
        check = make_sampler_op(draw_normal).check_distribution
        expected = match_failure(MissingSamplerOutput, shape=SHAPE)
        self.assert_fails(expected, check, lambda x: draw_normal(7))

    def test_message_names_output_route_and_finding(self):
        op = make_sampler_op(lambda: np.tile(draw_normal((16, 128)), (4, 1)))
        self.assertEqual(
            str(self.assert_fails(DistributionMismatch, op.check_distribution, NORMAL)),
            "output 'out' on cpu/eager has another distribution: "
            "the values of rows that are 16 apart are not independent",
        )

    def test_expected_must_be_cdf_or_sampler(self):
        self.refuses("must have a cdf", make_sampler_op(draw_normal).check_distribution, 0.3)


class TestFalseAlarms(Base):
    def test_false_alarm_rate_is_bounded_by_alpha(self):
        rng, level, alarm_count = np.random.default_rng(0), SignificanceLevel(), 0
        level.alpha = 0.01
        for _ in range(100):
            pilot, actual, expected = rng.standard_normal((3, 64, 4, 8))
            thresholds = marginals.Thresholds(pilot, 2.0**-23)
            alarm_count += bool(marginals.compare_with_cdf(actual, NORMAL.cdf, thresholds, level))
            alarm_count += bool(marginals.compare_with_draws(actual, expected, thresholds, level))
            alarm_count += find_strongest_dependence(actual, 0.0, level).strength > 1
        self.assertLessEqual(alarm_count, 5)


class TestSeeds(Base):
    def test_generator_and_seed_arguments_are_replaced(self):
        self.passes(
            Op(
                lambda x, rng: rng.normal(size=SHAPE), (Dense(1), np.random.default_rng(0))
            ).check_distribution,
            NORMAL,
        )
        seeded_op = Op(
            lambda x, seed: np.random.default_rng(seed).normal(size=SHAPE), (Dense(1), 7)
        )
        self.passes(seeded_op.check_distribution, NORMAL)

    def test_framework_samplers_pass(self):
        for name in ("torch", "paddle"):
            with self.subTest(name):
                op = Op(
                    lambda x, m=framework(name): m.randn(x.shape), (Dense(SHAPE),), backend=name
                )
                self.passes(op.check_distribution, NORMAL)

    def test_typed_and_raw_jax_keys_are_replaced(self):
        random = framework("jax").random
        for key in (random.key(0), random.PRNGKey(0)):
            op = Op(lambda key, x: random.normal(key, x.shape), (key, Dense(SHAPE)), backend="jax")
            self.passes(op.check_distribution, NORMAL)


class TestInOtherChecks(Base):
    def test_random_reference_is_compared_by_distribution(self):
        def reference(x):
            return x * np.random.default_rng().binomial(1, 0.7, x.shape) / 0.7

        self.passes(Op(make_dropout(0.3), (Dense(SHAPE),), reference=reference).check_output)
        for check in ("check_output", "check_output_stability"):
            wrong = Op(make_dropout(0.7), (Dense(SHAPE),), reference=reference)
            self.assert_fails(
                match_failure(DistributionMismatch, against="reference"), getattr(wrong, check)
            )

    @needs("torch")
    def test_stability_compares_two_dtypes_by_distribution(self):
        torch = framework("torch")
        record = self.passes(Op(torch.bernoulli, (Dense(SHAPE),)).check_output_stability)
        self.assertEqual(record.details["by distribution"], ["out against float64"])
        biased = Op(
            lambda p: torch.bernoulli(p * 0.9 if p.dtype == torch.float32 else p),
            (Dense(SHAPE),),
            backend="torch",
        )
        self.assert_fails(
            match_failure(DistributionMismatch, against="float64"), biased.check_output_stability
        )
