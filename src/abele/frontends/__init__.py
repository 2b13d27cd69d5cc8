"""The two public APIs. Both sit on one engine, and neither imports the other."""
