"""Targets, and the cost of a whole program on one."""
