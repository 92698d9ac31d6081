"""Holding on to values and settings, and putting the user's back as they were."""
