"""The public name of `check_rule`."""

from eqsat_hlo.lab.check_example import check_rule

__all__ = ["check_rule"]
