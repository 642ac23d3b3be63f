"""Registration of serial scans, and the change between them."""
