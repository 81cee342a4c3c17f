"""References and their inputs: small configs, variants, weights and batches."""
