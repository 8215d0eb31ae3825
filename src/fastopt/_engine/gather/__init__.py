"""Pickles of format versions 1 to 4 refer to this package."""
