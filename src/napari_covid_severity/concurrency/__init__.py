"""Executors, the worker process, the thread pool and the directory lock."""
