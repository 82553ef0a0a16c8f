"""The three FMIL stages and the FCML loss."""
