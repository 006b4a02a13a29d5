"""Ops as shared libraries that need no Python: their plans, tables of those, and the C code that reads them."""
