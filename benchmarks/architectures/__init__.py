"""Holds attnx.enable to eager attention on a tiny random model of every transformers architecture."""
