"""Java's .properties format, in which TorchServe's config.properties is written."""

import re

CONTINUATION = re.compile(r"(?<!\\)(?:\\\\)*\\$")
ENTRY = re.compile(r"((?:\\.|[^\\=: \t\f])*)[ \t\f]*[=:]?[ \t\f]*(.*)", re.DOTALL)
ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|(.))")
CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f"}


def parse_properties(text: str) -> dict[str, str]:
    """Space after a value is dropped, though Java keeps it: nobody who leaves it there means it."""
    properties, begun = {}, ""
    for line in [*re.split(r"\r\n|\r|\n", text), ""]:
        line = line.lstrip(" \t\f")
        if not begun and line.startswith(("#", "!")):
            continue
        if CONTINUATION.search(line):
            begun += line[:-1]
        elif begun or line:
            entry = ENTRY.fullmatch(begun + line)
            assert entry
            properties[_unescaped(entry[1])] = _unescaped(entry[2]).strip()
            begun = ""
    return properties


def _unescaped(text: str) -> str:
    return ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else CONTROLS.get(found[2], found[2]), text)
