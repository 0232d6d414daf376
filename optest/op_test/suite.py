"""The checks under the names, and with the keywords, that Paddle's test files use."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from optest import backends
from optest.api import suite
from optest.api.aliasing import is_aliased
from optest.api.origin import Origin
from optest.api.runner import perform_check
from optest.arrays.dtypes import Array
from optest.backends.paddle import places, registry
from optest.backends.paddle.callers import has_inplace_variant
from optest.case.case import Case
from optest.declaration.attributes import read_attributes
from optest.execution.context import Context
from optest.execution.records import Record
from optest.op_test import checks, conventions
from optest.op_test.checks import Keywords, OutputChecker
from optest.op_test.inspection import Inspection
from optest.op_test.keywords import (
    GRAD_KEYWORDS,
    GRAD_KEYWORDS_WITH_PLACE,
    OUTPUT_KEYWORDS,
    OUTPUT_KEYWORDS_WITH_PLACE,
    bind_arguments,
)
from optest.op_test.translate import translate_declaration

# Only these are read: the files use names such as `places` and `repeat` for their own purposes.
ATTRIBUTES = ("op_type", "python_api", "inputs", "outputs", "attrs", "python_out_sig")

__unittest = True  # keeps these frames out of tracebacks


class OpTest(Inspection, suite.OpTest):
    outputs: Any = {}
    check_each_alone = True  # optest's own: see `each_alone` of check_grad
    check_prim = check_prim_pir = check_pir_onednn = is_calc_ref = False  # the files read these
    _attribute_names: Sequence[str] = ATTRIBUTES

    @classmethod
    def setUpClass(cls) -> None:
        """Seed as Paddle does, once for the class, so that each test gets its usual data."""
        cls.addClassCleanup(np.random.set_state, np.random.get_state())
        cls.addClassCleanup(random.setstate, random.getstate())
        np.random.seed(123)
        random.seed(124)

    def _seed_generators(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _origin(self) -> Origin:
        origin = super()._origin()
        if not is_aliased():
            return origin
        return origin._replace(
            rerun=lambda: origin.rerun().replace("unittest", "optest.op_test", 1)
        )

    def _declared_case(self, origin: Origin) -> Case:
        return translate_declaration(read_attributes(self, self._attribute_names), origin)[0]

    def _get_places(self) -> list[Any]:
        """List the places that have a kernel for the operator."""
        backend, op_type = backends.load("paddle"), getattr(self, "op_type", "")
        names = ["cpu"] if getattr(self, "_cpu_only", False) else backend.get_default_places(Case())
        supported = [name for name in names if name == "cpu" or registry.has_kernel(op_type, name)]
        return [places.to_place(name) for name in supported]

    _get_default_places = _get_places  # vendors' files replace `_get_places`, on this very class

    def _select_places(self, place: Any) -> tuple[Any, ...] | None:
        if place is not None:
            return (place,)
        if self._get_places != self._get_default_places or getattr(self, "_cpu_only", False):
            return tuple(self._get_places()) or None
        return None

    def _select_modes(self, case: Case, keywords: Keywords, with_inplace: bool) -> tuple[str, ...]:
        if not case.op_type:
            return ("eager", "static")
        if not keywords.get("check_dygraph", True) or getattr(self, "use_custom_device", False):
            modes = ["kernel", "static"]
        else:
            modes = ["eager" if case.function else "traced", "static"]
        if keywords.get("check_pir") and case.function:
            modes.append("pir")
        is_opted_out = getattr(self, "no_need_check_inplace", False)
        if with_inplace and not is_opted_out and has_inplace_variant(case):
            modes.append("inplace")
        return tuple(modes)

    def _perform_paddle_check[T](
        self,
        name: str,
        place: Any,
        keywords: Keywords,
        check: Callable[[Context, Keywords], T],
        is_isolated: bool = True,
    ) -> tuple[Record, T]:
        """Run `check` on the case that the class and Paddle's `keywords` describe."""
        origin = self._origin()
        record, ignored_names = Record(origin.test, name), list[str]()

        def declare_case() -> Case:
            attributes = read_attributes(self, self._attribute_names)
            case, ignored_names[:] = translate_declaration(attributes, origin)
            modes = self._select_modes(case, keywords, with_inplace=name == "check_output")
            return case.replace(places=self._select_places(place), default_modes=modes)

        run_check = partial(
            checks.run_with_conventions, check=check, keywords=keywords, ignored_names=ignored_names
        )
        return record, perform_check(record, origin, declare_case, run_check, is_isolated)

    def check_output(self, *args: Any, **keywords: Any) -> Any:
        return self._check_output(None, bind_arguments(OUTPUT_KEYWORDS, args, keywords))

    def check_output_with_place(self, place: Any, *args: Any, **keywords: Any) -> Any:
        return self._check_output(place, bind_arguments(OUTPUT_KEYWORDS_WITH_PLACE, args, keywords))

    def _check_output(self, place: Any, keywords: Keywords) -> Any:
        return self._perform_paddle_check("check_output", place, keywords, checks.check_outputs)[0]

    def check_inplace_output_with_place(
        self, place: Any, no_check_set: Any = None, inplace_atol: float | None = None
    ) -> Any:
        return self._check_output(place, {"no_check_set": no_check_set, "atol": inplace_atol})

    def check_grad(self, *args: Any, **keywords: Any) -> Any:
        return self._check_grad(None, bind_arguments(GRAD_KEYWORDS, args, keywords))

    def check_grad_with_place(self, place: Any, *args: Any, **keywords: Any) -> Any:
        bound = bind_arguments(GRAD_KEYWORDS_WITH_PLACE, args, keywords)
        bound.pop("numeric_place", None)  # which is not used, and cannot be pickled for a worker
        return self._check_grad(place, bound)

    def _check_grad(self, place: Any, keywords: Keywords) -> Any:
        check = partial(checks.check_gradients, each_alone=self.check_each_alone)
        return self._perform_paddle_check("check_grad", place, keywords, check)[0]

    def _get_gradient(
        self,
        input_to_check: Any,
        place: Any,
        output_names: Any,
        no_grad_set: Any,
        user_defined_grad_outputs: Any = None,
        **_: Any,
    ) -> list[Array]:
        """Compute the gradients of the mean of the outputs' means, on the static route."""
        keywords = {
            "inputs_to_check": input_to_check, "no_grad_set": no_grad_set, "check_dygraph": False,
            "output_names": output_names, "user_defined_grad_outputs": user_defined_grad_outputs,
        }  # fmt: skip
        return self._perform_paddle_check("get_grad", place, keywords, checks.compute_gradients)[1]

    def _assert_is_close(
        self,
        numeric_grads: Sequence[Array],
        analytic_grads: Sequence[Array],
        names: Sequence[str],
        max_relative_error: float,
        msg_prefix: str,
        atol: float | None = None,
    ) -> None:
        """Fail unless each of `analytic_grads` is close to its `numeric_grads`."""
        for expected, actual, name in zip(numeric_grads, analytic_grads, names, strict=True):
            conventions.require_close_gradients(
                actual, expected, max_relative_error, atol, name=name, msg_prefix=msg_prefix
            )

    def _calc_output(self, place: Any, no_check_set: Any = None) -> tuple[list[Array], list[str]]:
        """Return the declared outputs, computed on the static route, and their names."""
        keywords = {"check_dygraph": False, "no_check_set": no_check_set}
        check = checks.compute_outputs
        _, outputs = self._perform_paddle_check("calc_output", place, keywords, check)
        return list(outputs.values()), list(outputs)

    def calc_output(self, place: Any) -> list[Array]:
        return self._calc_output(place)[0]

    def check_output_with_place_customized(
        self, checker: OutputChecker, place: Any, check_pir: bool = False
    ) -> None:
        """Call `checker` in this process with the outputs of each route, shortest first."""
        keywords = {"check_dygraph": False, "check_pir": check_pir}
        check = partial(checks.compute_outputs, checker=checker)
        name = "check_output_customized"
        self._perform_paddle_check(name, place, keywords, check, is_isolated=False)

    def check_output_customized(
        self, checker: OutputChecker, custom_place: Any = None, check_pir: bool = False
    ) -> None:
        for place in [None, custom_place] if custom_place else [None]:
            self.check_output_with_place_customized(checker, place, check_pir)


class BenchmarkSuite(OpTest, suite.BenchmarkSuite):
    _attribute_names = (*ATTRIBUTES, "fetch_list")
