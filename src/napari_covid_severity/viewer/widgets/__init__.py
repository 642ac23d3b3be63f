"""Reusable widgets and dialogs, independent of any open scan."""
