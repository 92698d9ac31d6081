"""Capture: Dynamo's graphs with their real inputs, and the breaks between them."""
