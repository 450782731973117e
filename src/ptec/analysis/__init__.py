"""What can be told of a file without running it: its faults, and how it uses memory."""
