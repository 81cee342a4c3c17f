"""The files that a run is held to: snapshots, passing lists and known failures."""
