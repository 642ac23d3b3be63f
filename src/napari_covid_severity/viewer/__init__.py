"""All code that imports napari or Qt.

The GUI process never imports torch: inference runs in a worker process.
"""
