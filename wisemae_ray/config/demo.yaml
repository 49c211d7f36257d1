# What `wisemae demo` starts from: just enough training to tell its two drawn classes apart.
out: runs/demo
pretrain:
  model: tiny
  depth: 2
  width: 64
  decoder_depth: 1
  decoder_width: 64
  batch_size: 32
  max_steps: 60
  lr: 2e-3
mil:
  epochs: 30
