"""Out-of-distribution detection on long-tailed images.

`__init__.pyi` lists the public names. They load on first use, so `ltood --help` needs no torch.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
