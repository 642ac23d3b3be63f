"""A site's labelled scans: discovery, splitting by patient, and slice selection."""
