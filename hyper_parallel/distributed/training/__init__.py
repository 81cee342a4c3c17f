"""`train_step`, the loss on split logits, and clipping."""
