"""Query, retrieve and store over DIMSE and DICOMweb. `pacs.listener` is the storage SCP.

Only a call that names a server uses the network. Each call blocks, calls `progress(done, total)`
in the caller's thread, and raises `CancelledError` soon after its `cancel` event is set. Every
other failure is a `PacsError` or an `OSError`.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
