"""Files that other tools wrote, as runs. Nothing here imports torch."""
