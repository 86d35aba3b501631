"""The one generator of random programs, for `rules check` and for the tests."""

from __future__ import annotations

from eqsat_hlo.lab.sampling.control import Sampler
from eqsat_hlo.lab.sampling.terms import ELEMENT_TYPES

__all__ = ["ELEMENT_TYPES", "Sampler"]
