"""Everything that the user sees: figures, the notebook widget, the HTML report and terminal output."""
