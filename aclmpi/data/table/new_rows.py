"""A further table, read as a run read its own."""

from pathlib import Path

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.encoding import Encoding, NewData
from aclmpi.data.names import column_key
from aclmpi.data.table.features import Feature, Table
from aclmpi.data.table.outcomes import Outcome, labelled_rows
from aclmpi.data.table.sheets import read_sheet
from aclmpi.data.table.source import client_words
from aclmpi.errors import InputError, listing


def read_new(path: Path, config: DataConfig, encoding: Encoding, labelled: bool) -> NewData:
    features = [Feature(**stored) for stored in encoding.reader["features"]]
    config = config.model_copy(update={"sheet": None})
    needed = [feature.name for feature in features] + ([config.text] if config.text else [])
    sheet = read_sheet(path, needed, config)
    for name in needed:
        sheet.require(name, "a feature of the run")
    y = None
    if labelled:
        outcome = Outcome(encoding.coding.task, encoding.reader["label_keys"], encoding.labels)
        sheet, key = labelled_rows(sheet, config, outcome.task), column_key(config.label or "")
        y = outcome.of(Table(sheet, config))
        if encoding.labels and (y < 0).any():
            raise InputError(
                f"{sheet.cell(key, y.argmin())}, and the run knows the labels "
                f"{listing(encoding.labels, 10)}. Correct or remove that row, or train again."
            )
    x, unseen = Table(sheet, config).encoded(features, np.arange(len(sheet.lines)), encoding.text)
    notes = sheet.notes + [
        f"In '{name}', training did not see {listing(sorted(values))}: counted as no category."
        for name, values in unseen.items()
    ]
    clients = None
    if config.client and column_key(config.client) in sheet.columns:
        try:
            column = client_words(sheet, config)
            clients = np.array(column.spellings, object)[column.codes]
        except InputError:
            notes.append(f"Column '{config.client}' has empty cells, so it names no clients.")
    return NewData(x, y, "line", sheet.lines.tolist(), clients, notes)
