# Pretrain an encoder whose features depend little on the stain. It sets no size or schedule, so it combines with cpu.
pretrain:
  objective: invariance
  colour_jitter: 0.4
  optimiser: muon
  lr: 2e-3
