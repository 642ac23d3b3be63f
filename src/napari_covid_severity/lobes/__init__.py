"""Lobe segmentation from a lung mask, and the fissures between the lobes."""
