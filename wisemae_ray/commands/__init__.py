"""What the user types. Each checks its inputs, asks `stages` for what is lacking, and tells the result."""
