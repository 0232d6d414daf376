"""How the results of a reference that works in place are paired with the operator's."""

import numpy as np

from optest import Op
from tests.backends.matchers import match_value
from tests.support import Base, framework, uniform


def write_cache(key, cache, slot_mapping):
    cache[slot_mapping] = key  # Fault: slot -1 is padding, but overwrites the last row.


def write_valid_slots(key, cache, slot_mapping):
    is_valid = slot_mapping >= 0
    cache[slot_mapping[is_valid]] = key[is_valid]


class TestInPlaceReferenceReturningNone(Base):
    def make_op(self, function, slots, convert=np.asarray):
        arrays = (
            uniform(len(slots), 8, dtype="f"),
            uniform(32, 8, dtype="f", seed=1),
            np.array(slots),
        )
        return Op(
            function, tuple(map(convert, arrays)), reference=write_valid_slots, inplace="cache"
        )

    def test_check_all_reports_write_to_padding_slot(self):
        op = self.make_op(write_cache, [3, 9, 4, 20, 11, -1], framework("torch").from_numpy)
        self.assert_fails(match_value(name="cache"), op.check_all, skip="grad")

    def test_reference_that_changes_nothing_is_compared(self):
        self.passes(self.make_op(write_valid_slots, [-1]).check_output)
        self.assert_fails(match_value(name="cache"), self.make_op(write_cache, [-1]).check_output)
