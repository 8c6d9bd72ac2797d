"""The command line, and the checking, timing and tuning behind it."""
