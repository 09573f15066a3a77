"""Fake clouds whose instances are real sshd processes."""
