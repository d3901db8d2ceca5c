"""Federated learning for fleets of unequal clients.

The names in `__init__.pyi` and in `fedplat.parts` are public. Each is imported on first use, so that importing
fedplat does not import torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
