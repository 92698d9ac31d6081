"""The cures of graph breaks and recompiles: settings that can be tried, and edits of the user's lines."""
