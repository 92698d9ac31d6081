"""Captures Dynamo's graphs with their real inputs, and the graph breaks between them."""
