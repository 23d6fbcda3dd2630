"""What a fitted orbit is made of, and its saved form."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submod_attrs={"orbit": ["Model"]})
