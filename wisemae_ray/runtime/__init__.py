"""Runs work on Ray, embedded or on a cluster. No other folder imports Ray."""
