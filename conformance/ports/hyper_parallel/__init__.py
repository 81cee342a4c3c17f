"""The library as a port, and the checks that only it has. The only code here that imports the library."""
