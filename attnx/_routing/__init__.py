"""Which backends exist, which may run a call, and in what order."""
