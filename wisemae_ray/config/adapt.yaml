# Go on training the ViT that --pretrain.init names, on your tiles. It combines with cpu, in either order.
pretrain:
  objective: invariance
  colour_jitter: 0.4
  view_size: 0.375
  temperature: 0.3
  layer_decay: 0.85
  lr: 2e-3
  epochs: 10
