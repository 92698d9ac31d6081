"""Builds the views as plain data. The JavaScript in `app/` draws them, in the widget and in the report."""
