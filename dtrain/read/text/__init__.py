"""CSV and other delimited text: settling how a file is written, and reading it that way."""
