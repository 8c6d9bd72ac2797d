"""Writes the plan of each pass: its buffers, its tiles and its launches."""
