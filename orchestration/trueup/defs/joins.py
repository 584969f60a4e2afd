"""A join is an asset between its two inputs and its table."""

import dagster as dg

from trueup.defs.graph import GROUP, MIGRATIONS, Graph, relation_key, source_key
from trueup.schema.joins import HalfPlan
from trueup.schema.layout import Layout
from trueup.schema.slugs import slug
from trueup.sync.migrate import migrate
from trueup.sync.runs import catch_up
from trueup.verify.health import waiting_health


def input_specs(layout: Layout) -> list[dg.AssetSpec]:
    return [_input(half) for half in (layout.join.halves if layout.join else ())]


def _input(half: HalfPlan) -> dg.AssetSpec:
    if half.topic:
        return dg.AssetSpec(
            ["kafka", slug(half.topic)], description=f"The topic {half.topic}.", group_name=GROUP, kinds={"kafka"}
        )
    table = half.relation.removeprefix("ONLY ")
    return dg.AssetSpec(
        relation_key(half.source, table), description=f"{table} in Postgres.", group_name=GROUP, kinds={"postgres"}
    )


def join_asset(graph: Graph, layout: Layout) -> dg.AssetsDefinition:
    inputs = {each.key for each in input_specs(layout)}

    @dg.asset(key=source_key(layout), deps=[*inputs, MIGRATIONS], group_name=GROUP, kinds={"postgres"})
    def join(context: dg.AssetExecutionContext) -> dg.MaterializeResult[None]:
        """Pairs the halves that have come, and keeps those that wait in the state database."""
        with graph.session(context.log) as session:
            if not session.ledger.id:
                migrate(session)
            catch_up(session, layout.source)
            waiting = waiting_health(session, session.layouts([layout.name])[0])
        return dg.MaterializeResult(metadata={"halves waiting": waiting.halves, "oldest (s)": waiting.oldest_seconds})

    return join
