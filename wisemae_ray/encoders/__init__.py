"""Load any encoder, and embed tiles and slides with it."""
