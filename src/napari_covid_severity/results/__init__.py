"""The `Result` of an analysis, and what is derived from it for review and signing."""
