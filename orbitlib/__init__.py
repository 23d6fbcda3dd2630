"""Neural networks and data as dynamical systems.

The names in `__init__.pyi` load on first use, so that reading a store does not wait for torch.
"""

import lazy_loader

__version__ = "0.4.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
