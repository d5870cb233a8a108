"""Starting, stopping and checking clusters of real processes."""
