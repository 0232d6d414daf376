"""Under vmap, an inner batch axis makes a function's intermediates non-contiguous."""

from optest import Op
from optest.execution.failures.transforms import TransformReason
from tests.support import Base, framework

torch = framework("torch")


class TestInnerBatchAxis(Base):
    def test_view_of_an_intermediate_is_skipped(self):
        op = Op(lambda x: x.sin().view(-1), torch.linspace(-1, 1, 24).reshape(4, 6))
        record = self.passes(op.check_transforms, "vmap")
        self.assert_skipped(TransformReason.VMAP_AXES_UNAVAILABLE, record, axes={"x": 1})
