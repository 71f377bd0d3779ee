"""What needs nothing of a scenario: the cache, output folders, the progress display and other processes."""
