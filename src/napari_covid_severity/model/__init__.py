"""Preprocessing, weights and inference backends. Inference on a CPU does not import torch."""
