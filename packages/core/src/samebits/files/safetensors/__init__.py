"""Safetensors files and their shards."""
