"""DICOM reader: parse headers, group frames into stacks, select a stack, and decode it."""
