"""The subcommands of `workbench`, and the IPython magics."""
