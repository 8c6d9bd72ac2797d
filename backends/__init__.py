"""The built-in backends. Internal: a plug-in uses the names in `attnx.plugin`."""
