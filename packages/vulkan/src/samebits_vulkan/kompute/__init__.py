"""The runtime for programs that are built on Kompute."""
