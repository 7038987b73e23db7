"""Credentials, and who is let in."""
