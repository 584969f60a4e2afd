"""Dagster definitions, built from a workspace's files with no connection and no secret."""

from pathlib import Path

import dagster as dg

from trueup.defs import airbyte, automation, checks, extracts, marts, sensors, tables
from trueup.defs.graph import Graph


def build_definitions(root: Path) -> dg.Definitions:
    graph = Graph(root)
    models = marts.dbt_models(graph)
    return dg.Definitions(
        assets=[
            tables.migrations_asset(graph),
            *tables.source_assets(graph),
            *extracts.extract_assets(graph),
            *(airbyte.airbyte_asset(graph, source) for source in airbyte.airbyte_sources(graph)),
            *(tables.table_assets(graph, layout) for layout in graph.layouts),
            *models,
        ],
        asset_checks=[each for layout in graph.layouts for each in checks.table_checks(graph, layout)],
        sensors=sensors.all_sensors(graph),
        schedules=automation.all_schedules(graph, models),
    )
