"""The description of a call, and the contract that a backend signs."""
