"""A store as it is shown: the HTML report, verdicts as text, and the figure for one image."""

import lazy_loader

# Every command shows verdicts, and few need the page's libraries.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
