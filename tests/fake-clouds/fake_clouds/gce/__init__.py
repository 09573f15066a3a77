"""The fake Google Compute Engine."""
