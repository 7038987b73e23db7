"""Replay a measured log as a channel."""
