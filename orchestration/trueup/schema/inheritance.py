"""Whether a rebuilt rollup's sums follow from those of the old one."""

import re
from collections.abc import Mapping

from trueup.quoting import ch_name
from trueup.schema.expressions import words
from trueup.schema.layout import Layout
from trueup.schema.lineage import keeps_values, predecessors
from trueup.schema.rollups import BUCKET, GRAIN_SECONDS, RollupSql, utc_bucket
from trueup.schema.summaries import ROWS
from trueup.schema.sums import DISTINCT, VALUE


def inherited_rows(old: Layout, new: Layout, name: str) -> tuple[str, str] | None:
    """A select list and a condition that turn a rollup's old sums into its new ones, if those follow from them."""
    before, after = RollupSql(old, name), RollupSql(new, name)
    was = {now: each.name for now, each in predecessors(old, new).items() if keeps_values(each, new.column(now))}
    if (
        was.get(new.time or "") != old.time
        or old.where != new.where
        or GRAIN_SECONDS[after.declared.grain] < GRAIN_SECONDS[before.declared.grain]
        or words(before.declared.where or "") != _condition(after, was, new.names)
        or any(was.get(each) not in before.dimensions for each in after.dimensions)
        or any(was.get(each) not in before.sums.distinct for each in after.sums.distinct)
    ):
        return None
    state, old_state = after.summary(), before.summary()
    assert old_state.time
    copies = [0, *(before.sums.distinct.index(was[each]) + 1 for each in after.sums.distinct)]
    own = {
        BUCKET: utc_bucket(old_state.time, after.declared.grain),
        DISTINCT: f"indexOf({copies}, {DISTINCT}) - 1",
        VALUE: VALUE,
    }
    fields = [f"CAST({own.get(g.name) or ch_name(was[g.name])} AS {g.plain_type})" for g in state.groups]
    old_sums = {(_role(each.name), each.of): each for each in old_state.sums}
    for each in state.sums:
        source = old_sums.get((_role(each.name), each.of and was.get(each.of, "")))
        if not source or source.type.partition("(")[0] != each.type.partition("(")[0]:
            return None
        fields.append(f"CAST({source.name} AS {each.type})")
    return ", ".join(fields), f"has({copies}, {DISTINCT})" if before.sums.distinct else "true"


def _role(sum_name: str) -> str:
    return sum_name if sum_name == ROWS else re.sub(r"_\d+$", "", sum_name)


def _condition(rollup: RollupSql, was: Mapping[str, str], columns: list[str]) -> list[str | None]:
    """Its `where`, word by word, in the old columns' names."""
    return [was.get(word) if word in columns else word for word in words(rollup.declared.where or "")]
