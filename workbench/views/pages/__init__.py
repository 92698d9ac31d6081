"""The workbench's views as plain data. The script in `app/` draws them, in the widget and in the report."""
