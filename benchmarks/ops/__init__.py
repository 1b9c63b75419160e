"""The single ops and the norms: their cases, implementations, measurement and report."""
