"""Training set preparation: importing, splitting, forging and annotating."""
