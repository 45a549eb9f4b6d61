"""Generates the site's pages from the spec and the committed reports. `hooks` is the entry."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
