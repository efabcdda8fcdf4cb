"""Overrides that are quoted for the shell only."""

import shlex

import pandas as pd
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from neuromtl.cli.quoting import quote_overrides
from neuromtl.errors import InputError
from tests.cohorts import write_table_cohort

STRINGS = [
    "scans/*[0-9].tsv",
    "[ab]*/sub-[0-9]",
    "Score (total)",
    "被试.tsv",
    "~/scans/*.tsv",
    "Age > 5 and dx == 'a, b'",
    'site in ["A", "B"]',
    "Parkinson's",
    "C:\\données\\",
]


def parse_override(override, *flags):
    return OverridesParser.create().parse_override(quote_overrides([override, *flags])[0])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, text) for text in STRINGS),
        ("[a/*[0-9].tsv, é.tsv,3]", ["a/*[0-9].tsv", "é.tsv", 3]),
        (
            "[{files:é/*.csv,weights:true},{columns:[a (b)]}]",
            [{"files": "é/*.csv", "weights": True}, {"columns": ["a (b)"]}],
        ),
    ],
)
def test_rejected_strings_are_quoted(text, expected):
    assert parse_override(f"+data.key={text}").value() == expected


def test_valid_arguments_are_unchanged():
    arguments = ["-m", "--config-dir=é", "a=1,2", "a=range(3)", "a=[1,{b:c}]", 'a="x > 1"', "~a", "a=", "a=${b}"]
    assert quote_overrides(arguments) == arguments


def test_commas_still_separate_the_choices_of_a_sweep():
    override = parse_override("data.target=Score (a, b),Age", "-m")
    assert [choice.strip('"') for choice in override.sweep_string_iterator()] == ["Score (a, b)", "Age"]


@pytest.mark.parametrize("text", ["Größe, cm", "[1,2", "range(a)", '"Age > 5', "é\\,b", "{é}"])
def test_an_ambiguous_value_is_shown_with_both_pairs_of_quotes(text):
    with pytest.raises(InputError, match="quote it twice") as error:
        quote_overrides([f"data.target={text}"])
    suggestion = str(error.value).partition("twice: ")[2].removesuffix(". For a sweep, add -m.")
    assert parse_override(*shlex.split(suggestion)).value() == text


def test_a_dry_run_accepts_unquoted_overrides_and_describes_each_input(command, tmp_path):
    cohort = write_table_cohort(tmp_path)
    table = pd.read_csv(cohort.table, sep="\t").rename(columns={"Age": "Age (years)"})
    table.to_csv("被试.csv", index=False)
    features = table[["participant_id"]].assign(a=table.index % 5 / 7, b=table.index % 3 / 7)
    features.loc[2, "a"] = None
    features.to_csv("épaisseur.csv", index=False)
    output = command(
        "train",
        "data=table",
        "data.table=被试.csv",
        "data.target=Age (years)",
        "data.query=`Age (years)` > 0",
        "data.inputs=[{files:series/*[0-9].tsv},{files:series/*,region_columns:1-9},{features:épaisseur.csv}]",
        "dry_run=true",
    )
    assert "Input 1: correlations\n  Regions: 16\n  Subjects with dead regions" in output
    assert "Input 2: correlations\n  Regions: 9\n  Subjects with dead regions" in output
    assert "Input 3: tabular features\n  Features: 2\n  Subjects with missing values (1): sub-003 (1)" in output
