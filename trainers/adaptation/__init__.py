"""Target block fine-tuning: classify a distribution shift, and train only the matching blocks."""
