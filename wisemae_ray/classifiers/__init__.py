"""Slide classifiers: multiple-instance learning on bags of tile features."""
