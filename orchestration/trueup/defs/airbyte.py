"""An Airbyte connection is an asset between its source's tables and the raw tables."""

import dagster as dg

from trueup.defs.graph import GROUP, MIGRATIONS, Graph, source_key
from trueup.schema.slugs import slug
from trueup.sync.landing import last_landing
from trueup.sync.migrate import migrate
from trueup.sync.runs import catch_up


def airbyte_key(source: str) -> dg.AssetKey:
    return dg.AssetKey(["airbyte", slug(source)])


def airbyte_sources(graph: Graph) -> list[str]:
    return list(dict.fromkeys(each.source for each in graph.layouts if each.source_type == "airbyte"))


def airbyte_asset(graph: Graph, source: str) -> dg.AssetsDefinition:
    inputs = {source_key(each) for each in graph.layouts if each.source == source}

    @dg.asset(key=airbyte_key(source), deps=[*inputs, MIGRATIONS], group_name=GROUP, kinds={"airbyte"})
    def connection(context: dg.AssetExecutionContext) -> dg.MaterializeResult[None]:
        """Runs the connection's sync, then trues its tables up from what landed. Stopping the run cancels the job."""
        with graph.session(context.log) as session:
            if not session.ledger.id:
                migrate(session)
            catch_up(session, source)
            written = session.take_written().values()
            return dg.MaterializeResult(
                metadata={
                    "Airbyte job": last_landing(session.ledger, source).job,
                    "rows added": sum(each.added for each in written),
                    "rows cancelled": sum(each.cancelled for each in written),
                }
            )

    return connection
