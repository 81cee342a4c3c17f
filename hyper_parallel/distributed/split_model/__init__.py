"""What every split model gets, whatever its axes: guards, and methods that all ranks run together."""
