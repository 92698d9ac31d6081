"""Saves tensors and global settings for replays, and restores the user's state afterwards."""
