"""The immutable graph, the definitions of its ops, and reading and writing MLIR."""
