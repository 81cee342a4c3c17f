"""What the checks share: running one program on the reference and on a port, and comparing the two."""
