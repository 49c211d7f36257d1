"""Scripts that time wisemae_ray beside its peers. Run one as `python -m benchmarks.NAME`."""
