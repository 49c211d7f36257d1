"""Metrics, intervals, probes and fine-tuning."""
