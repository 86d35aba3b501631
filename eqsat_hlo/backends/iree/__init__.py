"""IREE."""

from __future__ import annotations

from eqsat_hlo.backends.iree.tools import HOST_FLAGS, Iree

__all__ = ["HOST_FLAGS", "Iree"]
