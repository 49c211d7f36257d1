"""Self-distillation with a teacher, small extra views and no decoder. A test copies this into `objectives/`."""

import copy

from wisemae_ray.pretraining.architecture import Architecture
from wisemae_ray.pretraining.method import Method, TrainingCost, ViewGroup


class Toy(Method):
    own_settings = ("temperature",)
    default_temperature = 0.1

    def views(self):
        return [ViewGroup(1, self.tile_px, 0.5, 0.0), ViewGroup(3, self.tile_px // 2, 0.1, 0.1)]

    def cost(self, value_bytes):
        return TrainingCost(flops_per_tile=10**6, state_bytes=10**6, bytes_per_tile=10**5 * value_bytes)

    def build(self, generator):
        from timm.models import VisionTransformer

        from wisemae_ray.pretraining.model import initialise

        stack = Architecture.of(self.settings, self.tile_px).encoder
        sizes = {"embed_dim": stack.width, "depth": stack.depth, "num_heads": stack.heads}
        vit = VisionTransformer(self.tile_px, num_classes=0, dynamic_img_size=True, **sizes)
        initialise(vit, generator)
        for table in (vit.cls_token, vit.pos_embed):
            table.data.normal_(std=0.02, generator=generator)
        self.model.student, self.model.teacher = vit, copy.deepcopy(vit).requires_grad_(False)

    def loss(self, part):
        from torch.nn.functional import cross_entropy

        whole, small = (group.flatten(0, 1).movedim(3, 1) / 128 - 1 for group in part.views)
        targets = (self.model.teacher(whole) / self.temperature).softmax(dim=1).repeat_interleave(3, dim=0)
        return cross_entropy(self.model.student(small), targets, reduction="sum")[None] / 3

    def after_step(self, batch, context):
        for teacher, student in zip(self.model.teacher.parameters(), self.model.student.parameters(), strict=True):
            teacher.lerp_(student, 0.1)

    def export(self, folder, tiles):
        from wisemae_ray.pretraining.timm_folder import save_encoder, vit_config

        save_encoder(self.model.teacher.state_dict(), vit_config(self.settings, self.tile_px), tiles, folder)
