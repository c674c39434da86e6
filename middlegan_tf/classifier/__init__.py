"""The served classifier: its training data, linear head, fine-tuning and calibration."""
