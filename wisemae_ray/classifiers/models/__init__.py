"""A file a model. Each defines `Model`, and its file name is its name in `mil.models`."""
