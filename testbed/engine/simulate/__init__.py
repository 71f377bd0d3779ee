"""The engine with a virtual clock."""
