"""peft's LoRA adapters on a split model. peft is imported only once a model has one."""
