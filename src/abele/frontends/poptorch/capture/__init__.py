"""A user's module as a function that the engine can trace. See docs/capture.md."""
