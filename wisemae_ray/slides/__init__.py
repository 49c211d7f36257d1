"""Whole-slide files: their headers, their pyramids, and reading squares of pixels from them."""
