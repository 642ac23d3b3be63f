"""The recipe for the E2.5D U-Net."""
