"""The public calls and the module. Each turns its arguments into a `Call` and its `Settings`, and does no more."""
