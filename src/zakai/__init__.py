"""The optimal filter for a hidden SDE, to a stated tolerance.

The public names are listed in `__init__.pyi`. Each loads on first use, so that `zakai --help` does not wait for JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
