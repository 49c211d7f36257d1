"""CLAM-MB (Lu et al. 2021): an attention branch for each class."""

from wisemae_ray.classifiers.layers.clam import Clam


class Model(Clam):
    def __init__(self, dim: int, classes: int) -> None:
        super().__init__(dim, classes, branches=classes)
