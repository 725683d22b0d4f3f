"""What all results share: verdicts, typed tables, display, explorers, saving and loading."""
