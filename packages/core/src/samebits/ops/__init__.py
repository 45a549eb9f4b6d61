"""The public operations. Import them from `samebits`."""
