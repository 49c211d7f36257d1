# A small model and a short schedule, which take a few minutes on two cores.
# It shows the method working. An encoder for real use needs the defaults, and GPUs.
pretrain:
  model: tiny
  depth: 3
  width: 96
  decoder_depth: 1
  decoder_width: 64
  batch_size: 32
  lr: 2e-3
  max_steps: 1500
finetune:
  epochs: 10
  batch_size: 64
  lr: 4e-3
  augment: flips
  tiles_per_slide: 32
