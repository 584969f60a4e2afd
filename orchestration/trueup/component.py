"""Trueup as a Dagster component, for a `defs.yaml`."""

import dagster as dg

from trueup import definitions


class TrueupComponent(dg.Component, dg.Model, dg.Resolvable):
    """The assets, checks, sensors and schedules of a Trueup workspace."""

    workspace: str = "."
    """The folder with trueup.yaml, relative to this defs.yaml. By default the nearest one at or above it."""

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        return definitions(context.path / self.workspace)
