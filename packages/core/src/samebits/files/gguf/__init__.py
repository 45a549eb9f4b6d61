"""GGUF files, and what llama.cpp expects in them."""
