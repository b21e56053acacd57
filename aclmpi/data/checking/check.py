"""The steps of the check. Every rank takes them together, and all get the same result."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from aclmpi.data.checking import codes, reversal
from aclmpi.data.checking.findings import KINDS, Finding
from aclmpi.data.checking.gaps import find_gaps
from aclmpi.data.checking.overview import (
    MAX_CLASSES_SHOWN,
    Measure,
    Overview,
    measure_mean,
    measure_missing,
    measure_shares,
)
from aclmpi.data.checking.repeats import find_repeats, summarise_repeats
from aclmpi.data.checking.rows import CheckedRows, Column, Runs, count_runs
from aclmpi.data.checking.sharing import Sharing
from aclmpi.data.checking.spellings import ANSWERS, find_recodings, find_spellings
from aclmpi.data.checking.units import LevelSummary, find_units, summarise_levels
from aclmpi.distributed.aggregator import Content, Label

ROW_COUNTS = Label("each client's number of rows, and of gaps in a column", Content.COUNTS)
CATEGORY_COUNTS = Label("each client's count of each category of a column", Content.COUNTS)

# A column with more categories, or more counts over all clients, is checked for gaps alone.
MAX_CATEGORIES = 100
MAX_COUNTS = 2**24
# So many findings of one kind on one column are kept.
MAX_FINDINGS_ALIKE = 100


@dataclass(frozen=True, kw_only=True)
class DataCheck:
    """What the check found, the gravest first, and its table of the clients."""

    findings: list[Finding]
    overview: Overview
    notes: Sequence[str] = ()  # on what could not be checked


@dataclass(frozen=True, kw_only=True)
class CheckedColumn:
    """What one column adds to the check."""

    column: Column  # with any codes for missing made missing
    missing: np.ndarray  # each client's count of empty cells
    findings: list[Finding]
    measures: list[Measure] = field(default_factory=list)
    category_counts: np.ndarray | None = None  # (clients, keys), of an outcome
    levels: LevelSummary | None = None  # of a measurement


def check_rows(rows: CheckedRows, names: Sequence[str], sharing: Sharing) -> DataCheck:
    """Check the rows of all ranks, whose clients have these `names`. Every rank must call it."""
    checker = Checker(rows, names, sharing)
    outcome = [checker.check_column(column, shown=MAX_CLASSES_SHOWN) for column in rows.outcome]
    features = [checker.check_column(column) for column in rows.features]

    findings = [finding for checked in (*outcome, *features) for finding in checked.findings]
    findings += checker.check_units([*outcome, *features])
    findings += checker.check_direction(outcome[-1], [checked.column for checked in features])
    findings += checker.check_repeats()
    overview = Overview(
        names=names,
        sizes=checker.sizes,
        outcomes=[measure for checked in outcome for measure in checked.measures],
        case_mix=[measure for checked in features for measure in checked.measures],
        missing=measure_missing(
            {checked.column.name: checked.missing for checked in features}, checker.sizes
        ),
    )
    return DataCheck(findings=_gravest_first(findings), overview=overview)


def _gravest_first(findings: list[Finding]) -> list[Finding]:
    """Return the findings in order of kind, with at most MAX_FINDINGS_ALIKE of one on a column."""
    seen: Counter[tuple[str, str | None]] = Counter()
    kept = []
    for finding in findings:
        seen[finding.kind, finding.column] += 1
        if seen[finding.kind, finding.column] <= MAX_FINDINGS_ALIKE:
            kept.append(finding)
    return sorted(kept, key=lambda finding: KINDS.index(finding.kind))


class Checker:
    """Summarises one part of the rows at a time, and judges it. Every call is collective."""

    def __init__(self, rows: CheckedRows, names: Sequence[str], sharing: Sharing) -> None:
        self._rows = rows
        self._names = names
        self._sharing = sharing
        self.sizes = sharing.counts(ROW_COUNTS, sharing.sum_by_slot(rows.slots))

    def check_column(self, column: Column, *, shown: int = 1) -> CheckedColumn:
        """Check a column's values. The table gets the shares of up to `shown` categories."""
        sharing = self._sharing
        missing = sharing.counts(
            ROW_COUNTS, sharing.sum_by_slot(self._rows.slots[column.is_missing])
        )
        gaps = find_gaps(missing, self.sizes, column=column.name, names=self._names)
        checked = CheckedColumn(column=column, missing=missing, findings=gaps)
        if column.keys is None:
            return self._check_numbers(checked)
        if 0 < len(column.keys) <= min(MAX_CATEGORIES, MAX_COUNTS / len(self._names)):
            return self._check_categories(checked, column.keys, shown=shown)
        return checked

    def check_units(self, columns: Sequence[CheckedColumn]) -> list[Finding]:
        """Return the findings on other units, for which related columns are judged together."""
        summaries = {each.column.name: each.levels for each in columns if each.levels}
        return find_units(summaries, self.sizes, self._names)

    def check_direction(self, outcome: CheckedColumn, features: list[Column]) -> list[Finding]:
        """Return the findings on clients whose outcome looks reversed."""
        sharing = self._sharing
        rows = reversal.prepare_rows(self._rows.slots, features, outcome.column, sharing)
        if rows is None:
            return []
        nobody = np.zeros(len(self.sizes), bool)
        correlations = reversal.correlate(rows, self.sizes, sharing, left_out=nobody)
        suspects = reversal.clearly_negative(correlations, self.sizes)
        if suspects.any():  # they spoil the score by which the others are judged
            correlations = reversal.correlate(rows, self.sizes, sharing, left_out=suspects)

        return reversal.find_reversals(
            correlations,
            self.sizes,
            self._levels_of(outcome),
            outcome=outcome.column,
            names=self._names,
        )

    def check_repeats(self) -> list[Finding]:
        """Return the findings on copies of rows. An identifier, if it is copied too, adds proof."""
        rows = self._rows
        columns = [column.values for column in (*rows.outcome, *rows.features)] + rows.contents
        findings = self._find_repeats(columns)
        if rows.identifiers:
            named = {finding.client for finding in findings}
            more = self._find_repeats(columns + rows.identifiers)
            findings += [finding for finding in more if finding.client not in named]
        return findings

    def _levels_of(self, outcome: CheckedColumn) -> reversal.OutcomeLevels | None:
        """Return how high each client's outcome is, if that can be said."""
        counts = outcome.category_counts
        if counts is not None and counts.shape[1] == 2:
            return reversal.levels_of_classes(counts)
        if outcome.levels and outcome.levels.counts.any():
            return reversal.levels_of_numbers(outcome.column, outcome.levels, self._sharing)
        return None

    def _find_repeats(self, columns: list[np.ndarray]) -> list[Finding]:
        summary = summarise_repeats(self._rows.slots, columns, self.sizes, self._sharing)
        return find_repeats(summary, self._names)

    def _check_categories(
        self, checked: CheckedColumn, keys: Sequence[str], *, shown: int
    ) -> CheckedColumn:
        column = checked.column
        filled = self.sizes - checked.missing
        is_named = column.values >= 0
        counts = self._count(self._rows.slots[is_named], column.values[is_named], len(keys))

        findings = list(checked.findings)
        is_code = np.array([key in codes.CODE_TEXTS for key in keys])
        are_words = not any(key.lstrip("-")[:1].isdigit() for key in np.array(keys)[~is_code])
        is_code &= are_words and not is_code.all()
        for place in np.flatnonzero(is_code & counts.any(0)).tolist():
            findings += self._describe_code(keys[place], counts[:, place], filled, column.name)
        spellings = find_spellings(
            counts * ~is_code, keys, filled, column=column.name, names=self._names
        )
        return replace(
            checked,
            findings=findings + spellings,
            measures=measure_shares(column.name, counts, keys, filled, most=shown),
            category_counts=counts if shown > 1 else None,
        )

    def _check_numbers(self, checked: CheckedColumn) -> CheckedColumn:
        checked, runs = self._check_codes(checked)
        name = checked.column.name
        places = np.where(np.isin(runs.values, (0, 1, 2)), runs.values, 3).astype(np.int64)
        counts = self._count(runs.slots, places, len(ANSWERS), runs.counts)
        filled = counts.sum(1)
        only_answers = (filled > 0) & (counts[:, -1] == 0)
        if 2 * np.count_nonzero(only_answers) >= np.count_nonzero(filled) > 0:
            spellings = find_recodings(counts, column=name, names=self._names)
            checked = replace(checked, findings=checked.findings + spellings)
        else:
            checked = replace(checked, levels=summarise_levels(runs, self._sharing))

        if counts[:, 2:].any() or not counts.any():
            measures = [measure_mean(name, runs, self._sharing)]
        else:
            measures = measure_shares(name, counts[:, :2], ANSWERS[:2], filled, most=1)
        return replace(checked, measures=measures)

    def _check_codes(self, checked: CheckedColumn) -> tuple[CheckedColumn, Runs]:
        """Return a column of numbers and its runs, both without the codes for missing in it."""
        column, slots = checked.column, self._rows.slots
        runs = count_runs(slots[~column.is_missing], column.values[~column.is_missing])
        filled = self.sizes - checked.missing
        summary = codes.summarise_codes(runs, filled, self._sharing)
        if summary is None:
            return checked, runs

        findings = list(checked.findings)
        for code, is_meant in codes.find_codes(summary).items():
            counts = summary.counts[:, summary.codes == code][:, 0] * is_meant
            findings += self._describe_code(
                f"{code:.12g}", counts, filled, column.name, others=summary.others
            )
            of_slot = is_meant[self._sharing.own_clients]
            runs = runs.select(~((runs.values == code) & of_slot[runs.slots]))
            is_code = (column.values == code) & of_slot[slots]
            column = replace(column, values=np.where(is_code, np.nan, column.values))
        return replace(checked, column=column, findings=findings), runs

    def _describe_code(
        self,
        code: str,
        counts: np.ndarray,
        filled: np.ndarray,
        column: str,
        *,
        others: np.ndarray | None = None,
    ) -> list[Finding]:
        return codes.describe_code(
            code,
            counts,
            filled.clip(1),
            column=column,
            names=self._names,
            others=others,
            has_settings=self._rows.has_settings,
        )

    def _count(
        self, slots: np.ndarray, places: np.ndarray, width: int, counts: np.ndarray | None = None
    ) -> np.ndarray:
        own = self._sharing.count_by_slot(slots, places, width, counts)
        return self._sharing.counts(CATEGORY_COUNTS, own)
