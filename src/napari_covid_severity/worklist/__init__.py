"""The scans to be read: a persistent list that several processes share."""

from .rows import Row
from .store import Worklist

__all__ = ["Row", "Worklist"]
