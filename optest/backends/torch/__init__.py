"""PyTorch, eager or through torch.compile."""

from optest.backends.torch.backend import TorchBackend

BACKEND = TorchBackend()
