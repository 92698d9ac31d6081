"""What a person sees: figures, the notebook display, the report and the terminal."""
