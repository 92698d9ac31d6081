"""All use of private torch API, and every branch on torch's version, belongs in this package."""
