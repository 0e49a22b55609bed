"""How the names of columns are compared, and which role each suggests."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache

# These are what samples come from. People come first, since they differ more than their devices do.
SOURCES = ("subject", "user", "person", "participant", "patient", "speaker", "writer", "actor", "machine", "device")
SUBJECT = re.compile(rf"({'|'.join(SOURCES)})(_?(id|name|no|number))?")
NUMBERED = re.compile(r"(?!lag)((?:.*[^\W\d])?)[ _.]?(\d{1,7})", re.I)
LABEL = re.compile(r"labels?|class(es)?|target|category|activity|gesture|(class|label|activity)_?(name|label)")
COUNTER = re.compile(r"|index|idx|unnamed_\d+|row|step|frame|index_level_\d+")
ID = re.compile(
    r"id|uuid|\w+_id|id_\w+|(subject|user|class|activity)id|subject|user|person|participant|patient|speaker|session|trial|recording|series|device"
    r"|sample|file(_?name)?|path|name"
)
# These may move as evenly as a clock does.
NO_CLOCK = re.compile(r"batt|charge|odo|dist|posit|angle|depth|altitude|temperature|volt|seq|packet|count|remain|left")
REMARK = re.compile(r"(note|remark|comment|description)s?")
TIME = re.compile(
    r"(t|ts|time|date|date_?time|elapsed|epoch)(_?(s|ms|us|ns|sec|seconds|utc))?"
    r"|\w*time_?stamp\w*|seconds(_elapsed)?|ms|millis(econds)?"
)


@lru_cache(maxsize=4096)
def key(name: str) -> str:
    """Case, spaces and punctuation do not tell columns apart: 'Acc X' is 'acc_x'."""
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold()))


@lru_cache(maxsize=4096)
def words(name: str) -> str:
    """This is `key` with camelCase taken apart: 'userId' is 'user_id'."""
    return key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))


def is_id(name: str) -> bool:
    return bool(ID.fullmatch(words(name)) or COUNTER.fullmatch(words(name)))


def subject_column(names: Mapping[int, str]) -> int | None:
    """Of these columns, return the one that best says who or what a row comes from."""
    found = {column: match[1] for column, name in names.items() if (match := SUBJECT.fullmatch(words(name)))}
    return min(found, key=lambda column: SOURCES.index(found[column]), default=None)


def has_role(name: str) -> bool:
    return is_id(name) or any(role.fullmatch(words(name)) for role in (LABEL, TIME, REMARK))


def listed(columns: str | Sequence[str] | None) -> list[str]:
    """A flag separates its columns by commas, and Python may give a list."""
    return [name.strip() for name in (columns.split(",") if isinstance(columns, str) else columns)] if columns else []
