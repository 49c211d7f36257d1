"""Train an encoder and a linear head together, on bags of tiles. A tile image is a bag of one."""
