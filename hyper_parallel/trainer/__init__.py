"""transformers' `Trainer` and TRL's `SFTTrainer`, for a parallel model."""
