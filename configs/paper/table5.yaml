# Table 5: the wavelet, on TCGA-NSCLC.
sweep:
  score_by: [probe, finetune]
  grid:
    tiles.wavelet: [haar, db4, sym5]
