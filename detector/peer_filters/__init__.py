"""Wrappers that let a detector hear only some of its peers."""
