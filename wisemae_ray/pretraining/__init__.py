"""Masked-autoencoder pretraining on shards of tiles. Nothing here imports Ray."""
