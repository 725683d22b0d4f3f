"""The built-in operators: one file or folder each."""
