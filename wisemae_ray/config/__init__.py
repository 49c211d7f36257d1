"""The settings tree that the command line, YAML files and Python share."""
