"""What Dynamo's FX graphs contain: node metadata, checkpoints and context managers."""
