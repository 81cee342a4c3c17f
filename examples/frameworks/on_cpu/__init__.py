"""What each framework needs to run on CPU ranks. A port imports its module before the framework."""
