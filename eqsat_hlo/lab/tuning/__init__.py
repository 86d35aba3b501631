"""Sweeps: tuning a target's weights against the real back ends."""
