"""The public functions and classes, put together from the layers below."""
