"""Adapt a model to a site's grade thresholds, custom classes and corrected masks."""
