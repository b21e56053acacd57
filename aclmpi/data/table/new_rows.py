"""A further table, read as a run read its own."""

from pathlib import Path

import numpy as np

from aclmpi.config import DataConfig
from aclmpi.data.clients import SourceOverrides
from aclmpi.data.features.encoding import Encoding, NewData
from aclmpi.data.names import column_key
from aclmpi.data.table.features import Feature, Table
from aclmpi.data.table.files import read_sheet
from aclmpi.data.table.outcomes import Outcome, labelled_rows
from aclmpi.data.table.source import client_words, ends_in_totals
from aclmpi.errors import InputError, listing


def read_new(
    path: Path, config: DataConfig, encoding: Encoding, labelled: bool, given: SourceOverrides
) -> NewData:
    features = [Feature(**stored) for stored in encoding.reader["features"]]
    config = config.model_copy(update={"sheet": None})
    needed = [feature.name for feature in features] + ([config.text] if config.text else [])
    roles = [config.client, *([config.label, config.event] if labelled else [])]
    wanted = {column_key(name) for name in (*needed, *roles) if name}
    sheet = read_sheet(path, needed, wanted.__contains__, config)
    for name in needed:
        sheet.require(name, "a feature of the run")
    # Every row gets a prediction, unless "Total" stands in place of its client or a number.
    strict = [f.name for f in features if f.categories is None] + [config.client or ""]
    unusable = sheet.totals in {column_key(name) for name in strict if name}
    if (ends_in_totals(sheet, config) if labelled else unusable) and len(sheet.lines) > 1:
        sheet = sheet.without_totals()
    y, reader, task = None, encoding.reader, encoding.task
    if labelled:
        sheet = labelled_rows(sheet, config, type(task))
    table = Table(sheet, config, reader.get("decimal", ""))
    if labelled:
        size = task.typical_size
        keys, percent = reader["label_keys"], reader.get("label_percent")
        y = Outcome(type(task), keys, encoding.labels, percent, size).of(table)
        if encoding.labels and (y < 0).any():
            raise sheet.fault(
                column_key(config.label or ""),
                y.argmin(),
                f", and the run knows the labels {listing(encoding.labels, 10)}. Correct or "
                "remove that row, or train again.",
            )
    x, unseen = table.encoded(features, np.arange(len(sheet.lines)), given.text or encoding.text)
    notes = sheet.notes + [
        f"In '{name}', training did not see {listing(sorted(values))}, or too seldom: counted as "
        "no category."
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
