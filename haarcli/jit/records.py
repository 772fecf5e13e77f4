"""Records: NumPy structured values whose fields a kernel reads and writes by name.

A kernel receives an array without dimensions as one record, and any other as a pointer to records.
"""

from typing import Any

import numpy as np


def define_record(**fields: Any) -> np.dtype:
    """Return a record type. `int` and `float` fields have 64 bits, and a field may be another record."""
    return np.dtype(list(fields.items()), align=True)


def create_record(record_type: np.dtype, **fields: Any) -> np.ndarray:
    """Return one record. The fields that are not given are 0."""
    record = np.zeros((), record_type)
    for name, value in fields.items():
        record[name] = value
    return record


def create_records(record_type: np.dtype, **columns: Any) -> np.ndarray:
    """Return as many records as the first of the `columns` has values. A scalar column is repeated."""
    records = np.zeros(len(next(iter(columns.values()))), record_type)
    for name, column in columns.items():
        records[name] = column
    return records
