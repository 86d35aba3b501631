"""Fitting a target to this machine, by timing rewrites of random layers."""
