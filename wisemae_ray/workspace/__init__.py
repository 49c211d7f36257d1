"""What a workspace holds: keys, atomic files and the stored formats."""
