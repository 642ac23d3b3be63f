"""Network architectures. Every module here imports torch."""
