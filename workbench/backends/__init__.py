"""The compilers that the workbench can run a graph under."""
