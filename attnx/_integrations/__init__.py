"""Puts attnx under code that was written for torch or transformers."""
