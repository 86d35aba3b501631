"""XLA, on a CPU and on a GPU."""

from __future__ import annotations

from eqsat_hlo.backends.xla.runtime import XlaProgram, import_jax

__all__ = ["XlaProgram", "import_jax"]
