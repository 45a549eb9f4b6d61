"""What the loaders of transformers and diffusers expect, known without importing either."""
