"""The soak test: many fits in a row, and a verdict on what they leave behind."""
