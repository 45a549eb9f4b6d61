"""Variants of the CPU backend that the conformance suite runs as `module:Class`."""
