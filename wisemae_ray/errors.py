"""The failures that a user can act on. Each message names the file, the cause and the remedy."""


class InputError(ValueError):
    """A setting or an input file is wrong. The command line exits with status 2."""


class SlideError(Exception):
    """One slide cannot be read. It fails alone, and the command line exits with status 3."""
