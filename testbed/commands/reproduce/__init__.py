"""The published studies, each run by one command."""
