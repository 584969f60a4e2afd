"""Named checks of a server's settings and a role's rights, for `doctor` and before a slot is made."""

import re
from collections.abc import Iterator

from trueup.checks import Check, check
from trueup.postgres.connection import APPLICATION_NAME, Connection
from trueup.postgres.providers import provider_of
from trueup.quoting import pg_name

_ON_THE_PRIMARY = (
    "A standby cannot make a publication. Run on the primary: CREATE PUBLICATION for_trueup WITH "
    "(publish_via_partition_root = true); add the declared tables to it, and set `publication: for_trueup`."
)


def version_check(connection: Connection) -> Check:
    return check("version", connection.version >= 14, f"Postgres {connection.version} is too old. Use 14 or later.")


def streaming_checks(connection: Connection, *, needs_slot: bool, needs_publication: bool) -> Iterator[Check]:
    setting, provider = dict(connection.rows("SELECT name, setting FROM pg_settings")), provider_of(connection)
    role, database, replicates, creates, standby, slots, senders = connection.rows(
        """
        SELECT current_user, current_database(),
            rolsuper OR rolreplication OR EXISTS (
                SELECT FROM pg_roles r WHERE r.rolname = 'rds_replication' AND pg_has_role(r.oid, 'MEMBER')),
            has_database_privilege(current_database(), 'CREATE'), pg_is_in_recovery(),
            (SELECT count(*) FROM pg_replication_slots), (SELECT count(*) FROM pg_stat_replication)
        FROM pg_roles WHERE rolname = current_user
        """
    )[0]
    yield check(
        "primary",
        not standby or connection.version >= 16,
        f"This server is a standby, and Postgres {connection.version} cannot stream from one, as 16 and later can. "
        "Make the primary the `url` and this server the `read_url`, or use `capture: cursor` or `snapshot`.",
    )
    yield check(
        "wal_level",
        setting["wal_level"] == "logical",
        f"wal_level is {setting['wal_level']}, and streaming needs logical. {provider.logical_wal} "
        "Or use `capture: cursor` or `snapshot`.",
    )
    yield check(
        "replication right",
        replicates,
        f"{role} may not replicate. {provider.to_replicate(role)}",
    )
    yield Check("replication connection", connection.why_no_stream())
    may_not_create = (
        f"{role} may not create a publication. Run: GRANT CREATE ON DATABASE {pg_name(database)} TO "
        f"{pg_name(role)}; or name one that exists under the source's `publication`."
    )
    can_publish = not needs_publication or (creates and not standby)
    yield check("publication right", can_publish, _ON_THE_PRIMARY if standby else may_not_create)
    for limit, used in (("max_replication_slots", slots), ("max_wal_senders", senders)):
        free = int(setting[limit]) - used
        yield check(
            limit,
            free > needs_slot,
            f"{limit} leaves {free} free. Trueup streams through one, and `verify` and `status` borrow another. "
            + provider.to_set(limit, used + 4),
            advisory=free >= needs_slot,
        )
    standbys = re.findall(r"[\w*]+", setting["synchronous_standby_names"].lower())
    yield check(
        "synchronous standbys",
        not {"*", APPLICATION_NAME}.intersection(standbys),
        "synchronous_standby_names would count Trueup as a standby, and commits would wait for it. "
        "List the real standbys by name there.",
    )
