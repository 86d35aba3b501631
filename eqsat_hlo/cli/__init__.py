"""The `eqsat-hlo` command."""
