"""The fake vast.ai."""
