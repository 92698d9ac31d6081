"""Has one module for each check. The catalog names the functions that are run."""
