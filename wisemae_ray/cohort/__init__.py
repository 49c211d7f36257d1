"""Which slides there are, their labels and patients, and who is held out."""
