"""History agreement: the open versions are the table's rows."""

from trueup.progress import counted
from trueup.schema.values import key_texts
from trueup.store.history import HistoryTable
from trueup.store.states import source_state
from trueup.sync.table import Table
from trueup.verify.findings import Finding, Report

_EXAMPLE_KEYS = 3


def check_history(table: Table, report: Report, *, repair: bool) -> None:
    """Call this after the table has been compared with the source. Until it is right, it is no measure."""
    if not table.layout.history:
        return
    history = HistoryTable(table.ledger, table.raw)
    is_wrong = any(each.check == "source" for each in report.findings)
    if (is_wrong and not repair) or not history.differences(1)[0]:
        return
    with table.lock() as writer:  # a batch can show in one and not yet in the other
        count, keys = history.differences(_EXAMPLE_KEYS)
        if repair and count:
            table.true_up_history(writer)
        is_ahead = writer.state.checkpoint.read_ahead > source_state(table.ledger, table.layout.source).position
    problem = f"{counted(count, 'open version')} unlike {table.name}"
    if not count or is_wrong:
        return
    if report.in_flight or is_ahead or not table.flow().settled:
        if not repair:
            mend = f"Run `trueup sync`, then `trueup verify {table.name} --repair`"
            report.undecided = report.undecided or f"its history has {problem}, while changes are in flight. {mend}"
    else:
        examples = key_texts(keys, table.layout.key_columns).to_pylist()[: keys.num_rows]
        report.findings.append(Finding("history", history.journal.name, None, problem, examples))
