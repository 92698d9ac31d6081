"""Private API of Dynamo: its frame callbacks, caches, guards and compile log."""
