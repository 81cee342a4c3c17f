"""Text that can be printed, stored and sent from an xdist worker."""


def encodable(text: str) -> str:
    """Python reads a file name that is not UTF-8 with lone surrogates in it. These become `\\udce9`."""
    return text.encode(errors="backslashreplace").decode()
