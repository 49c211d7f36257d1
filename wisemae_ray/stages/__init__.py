"""Each stage's key, what it still lacks, and the order in which that is made."""
