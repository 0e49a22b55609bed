"""The data's own grouping is found in its file names, and numbers that only count are passed over."""

import hashlib
import uuid
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convserve.reading.datasets.groups import Origin, find_groups

PEOPLE = ("ann", "bo", "cy", "di")


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def grouping(template, labels=("cat", "dog", "eel"), windows=1, flag=None):
    """Four sources each give five files of each class."""
    samples = Counter()
    for label in labels:
        for source, who in enumerate(PEOPLE):
            for take in range(5):
                name = template.format(
                    label=label,
                    who=who,
                    source=source,
                    take=take,
                    serial=5 * source + take,
                    hash=digest(who)[:8],
                    uuid=uuid.UUID(digest(label, who, take)[:32], version=4),
                    patient=4 * labels.index(label) + source,
                    rare="DSC" if source == take == 0 else "IMG",
                )
                samples[Origin(f"/home/user1/set_2/{name}", None, label, 0)] += windows
    return find_groups(samples, flag)


@pytest.mark.parametrize(
    ("template", "noun", "first"),
    [
        ("{label}_{who}_{take}.wav", "group", "ann"),
        ("{label}_{take}_{who}.wav", "group", "ann"),
        ("{label}_0{source}_{take}.wav", "group", "00"),
        ("{label}_take{take}_{source}_{uuid}.wav", "group", "0"),
        ("{label}/w000{source}_number-{serial}.png", "group", "w0000"),
        ("{label}/{take}_s{source}.png", "group", "s0"),
        ("{label}/{hash}_nohash_{take}.wav", "group", min(digest(who)[:8] for who in PEOPLE)),
        ("{who}/{label}/{take}.csv", "group", "ann"),
        ("{label}/{who}/{take}.csv", "group", "ann"),
        ("all.zip:{label}_{who}_{take}.wav", "group", "ann"),
        ("{label}_{who}.csv:{take}", "group", "ann"),
        ("{label}/photo_2024-01-0{source}_10-1{take}-00.jpg", "group", "2024-01-00"),
        ("Actor_0{source}/03-0{take}-{label}.wav", "actor", "actor00"),
        ("{label}/device{take}_Subject-{source}.csv", "subject", "subject0"),
        ("{label}/patient{patient}_{take}.jpeg", "patient", "patient0"),
    ],
)
def test_a_field_that_names_the_source_makes_the_groups(template, noun, first):
    found = grouping(template)
    assert (found.kind, found.noun, min(found.names.values())) == ("group", noun, first)
    assert set(Counter(found.names.values()).values()) <= {5, 15}


@pytest.mark.parametrize(
    "template",
    [
        "{label}/IMG_{serial:03}.jpg",
        "{label}/IMG{serial:03}.jpg",
        "{label}/P10100{serial:02}.JPG",
        "{label}/{rare}_{serial}.jpg",
        "{label}/{label}_{serial}.jpg",
        "{label}/image ({serial}).jpg",
        "{label}.{serial}.jpg",
        "{serial}_{label}.jpg",
        "{label}/{uuid}.jpg",
        "{label}/{serial}_jpg.rf.{uuid}.jpg",
        "{label}/{uuid}_{take}.jpg",
        "{label}/Screenshot 2024-01-01 at 1{source}.0{take}.00.png",
        "table.csv:{label}{serial}",
    ],
)
def test_serial_numbers_make_no_groups(template):
    assert grouping(template).kind == "sample"


def test_a_number_groups_long_recordings():
    found = grouping("{label}_{source}.mat", labels=("inner_race", "ball", "normal"), windows=20)
    assert found.describe() == "4 groups by field 1 from the end of the file names ('0', '1', '2', '3')"


def test_the_flag_overrules_the_names():
    assert grouping("{label}_{who}_{take}.wav", flag="none").kind == "sample"
    assert set(grouping("{label}_{who}_{take}.wav", flag=r"_(\d)\.").names.values()) == set("01234")


@given(st.lists(st.tuples(st.text("ab1_-/.: s", max_size=12), st.sampled_from("xyz"), st.integers(0, 2)), min_size=1))
def test_any_names_give_every_sample_a_group_or_none(files):
    samples = Counter(Origin(name, None, label, block) for name, label, block in files)
    found = find_groups(samples)
    assert found.names.keys() == (set() if found.kind == "sample" else samples.keys())
