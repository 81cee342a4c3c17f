"""From options and ini keys to the settings of a run."""
