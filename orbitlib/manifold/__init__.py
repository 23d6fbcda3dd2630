"""Submanifolds fitted to point clouds as orbits of vector fields (Sussmann's orbit theorem).

The names in `__init__.pyi` load on first use, so that `splits` and `stream` do not wait for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
