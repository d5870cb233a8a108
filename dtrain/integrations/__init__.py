"""Links to other tools. None of those is required, and each is imported only by its own module."""
