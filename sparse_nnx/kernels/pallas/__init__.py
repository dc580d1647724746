"""What the Pallas backends share."""
