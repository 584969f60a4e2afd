"""The one operation: within a scope, insert the signed difference between wanted and stored rows.

Doing it twice changes nothing, which is what makes replay, backfill and repair the same thing.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from trueup.schema.matching import group_ids
from trueup.store.raw import NET
from trueup.store.writer import Writer


@dataclass(frozen=True)
class Difference:
    cancels: pa.Table
    """Exact copies of stored rows, each with the `_sign` that undoes it and its own `_version`."""
    additions: pa.Table


def difference(stored: pa.Table, wanted: pa.Table) -> Difference:
    """`stored` has the rows that are not cancelled, each with its net sign, which is negative for a stray cancel."""
    content = wanted.column_names
    net = stored[NET].to_numpy()
    if not stored.num_rows:
        return Difference(stored.drop_columns(NET).append_column("_sign", pa.array([], pa.int8())), wanted)
    ids = group_ids(pa.concat_tables([stored.select(content), wanted]))
    stored_ids, wanted_ids = ids[: stored.num_rows], ids[stored.num_rows :]
    wrong = np.bincount(wanted_ids, minlength=len(ids)) != np.bincount(stored_ids, net, minlength=len(ids))
    wrong[stored_ids[net < 0]] = True  # a stray cancel row
    undone = np.repeat(np.arange(stored.num_rows), np.abs(net) * wrong[stored_ids])
    signs = pa.array(-np.sign(net[undone]), pa.int8())
    return Difference(
        cancels=stored.take(undone).drop_columns(NET).append_column("_sign", signs),
        additions=wanted.filter(wrong[wanted_ids]),
    )


def true_up(writer: Writer, stored: pa.Table, wanted: pa.Table) -> pa.Table:
    """Return the rows that were added, in the form of `stored`."""
    found = difference(stored, writer.unexpired(wanted))
    version, count = writer.insert(found.additions, found.cancels), found.additions.num_rows
    versioned = found.additions.append_column("_version", pa.repeat(pa.scalar(version, pa.uint64()), count))
    return versioned.append_column(NET, pa.repeat(1, count))
