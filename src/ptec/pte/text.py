"""Putting what a file holds into words."""


def printable(text: str) -> str:
    """Escape line breaks and terminal controls, which a name in a file may hold."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def size_text(size: int) -> str:
    """A number of bytes in binary units, such as "1.5 MiB"."""
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{size} B"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
