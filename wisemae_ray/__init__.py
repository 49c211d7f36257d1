"""WISE-MAE for whole-slide images."""
