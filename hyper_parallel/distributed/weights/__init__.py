"""A split model's weights: DTensors at rest, and plain local tensors while their module runs."""
