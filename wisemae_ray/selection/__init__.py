"""Choosing what to read from a slide: tissue, wavelet energy, ranking, and the tiles that follow."""
