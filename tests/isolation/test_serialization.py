import pickle

from optest.isolation.serialization import serialize
from tests.support import Base, framework


class TestSerialize(Base):
    def test_function_may_use_a_module_of_a_module_subclass(self):
        torch = framework("torch")
        payload = serialize(lambda: torch.backends.mkldnn, [], is_for_fork=False)
        self.assertIs(pickle.loads(payload)(), torch.backends.mkldnn)
