"""The name under which transformers knows attnx."""

NAME = "attnx"
