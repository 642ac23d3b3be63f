"""Slice classification: the grade scale, class prototypes and Grad-CAM gradients."""
