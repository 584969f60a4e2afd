"""A read-only ClickHouse login, as statements for a server and as a users file for the embedded engine."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

from trueup.local.plain_sql import AS_IN_POSTGRES
from trueup.quoting import ch_name, ch_text

READER = "reader"
"""The embedded engine's login for all tenants."""
LEDGER = "_tu_ledger"
PLACEHOLDER = "PASSWORD"
"""Stands for the password that a server's administrator chooses."""
_SETTINGS = {"readonly": "1"} | AS_IN_POSTGRES
_CHANGEABLE = (
    *AS_IN_POSTGRES,
    *("max_execution_time", "max_result_rows", "max_result_bytes", "result_overflow_mode", "max_block_size"),
    *("max_threads", "limit", "offset", "extremes", "session_timezone", "log_comment", "select_sequential_consistency"),
    *("enable_http_compression", "http_zlib_compression_level", "network_compression_method", "add_http_cors_header"),
    *("send_progress_in_http_headers", "http_headers_progress_interval_ms", "http_write_exception_in_output_format"),
    *("cancel_http_readonly_queries_on_client_close", "async_insert", "wait_for_async_insert"),
    *("date_time_input_format", "date_time_output_format", "low_cardinality_allow_in_native_format"),
    *("output_format_json_quote_64bit_integers", "output_format_json_quote_denormals"),
    *("output_format_arrow_string_as_string", "prefer_column_name_to_alias"),
)
"""What clients set. The rest are fixed, because some skip row policies, and some name files to read or write."""
_CAN_CHANGE = " CHANGEABLE_IN_READONLY"
_CATALOG = ("information_schema.*", "INFORMATION_SCHEMA.*")
"""BI tools list tables there. It shows a login only those that it may read."""
_PRIVATE = ("_tu_rejected", "_tu_departed", "_tu_move", "_tu_scratch_*")
# In a literal or a quoted name, ClickHouse reads these escapes as the two characters that XML cannot hold.
_NOT_XML = {0xFFFE: r"\xEF\xBF\xBE", 0xFFFF: r"\xEF\xBF\xBF"}


@dataclass(frozen=True)
class Login:
    user: str
    database: str
    readable: Sequence[str]
    """Tables, as GRANT names them."""
    filters: Mapping[tuple[str, str], str]
    """The condition of a row policy, by database and table."""
    hidden: Sequence[str] = ()
    """The exceptions to `readable`."""
    switched_off: Sequence[str] = ("serialize_query_plan",)
    """Settings that are 0, whatever the server's default. A shard that is sent a plan skips its row policies."""

    def statements(self, own_user: str, on_cluster: str = "") -> list[str]:
        """They can be run again. Policies come before grants, so no table is ever readable without its policy."""
        user = self.user
        settings = [
            *(f"{name} = {_literal(value)}{_CAN_CHANGE * (name in _CHANGEABLE)}" for name, value in _SETTINGS.items()),
            *(f"{name} = 0 CONST" for name in self.switched_off),
            *(name + _CAN_CHANGE for name in _CHANGEABLE if name not in _SETTINGS),
        ]
        return [
            f"CREATE USER IF NOT EXISTS {user}{on_cluster} IDENTIFIED BY '{PLACEHOLDER}'",
            f"ALTER USER {user}{on_cluster} DEFAULT DATABASE {self.database} SETTINGS {', '.join(settings)}",
            # A server may be set to show no rows of a table with policies to a user who has no permissive one.
            f"CREATE ROW POLICY OR REPLACE {user}_base{on_cluster} ON {self._filtered} "
            f"USING 1 TO {user}, {ch_name(own_user)}",
            *(
                f"CREATE ROW POLICY OR REPLACE {user}{on_cluster} ON {database}.{ch_name(table)} "
                f"USING {condition} AS RESTRICTIVE TO {user}"
                for (database, table), condition in self.filters.items()
            ),
            f"GRANT{on_cluster} {_selects([*self.readable, *_CATALOG])} TO {user} WITH REPLACE OPTION",
            *([f"REVOKE{on_cluster} {_selects(self.hidden)} FROM {user}"] if self.hidden else []),
        ]

    def removal(self, on_cluster: str = "") -> list[str]:
        policies = (self.user, f"{self.user}_base")
        return [
            f"DROP USER IF EXISTS {self.user}{on_cluster}",
            *(f"DROP ROW POLICY IF EXISTS {policy} ON {self._filtered}{on_cluster}" for policy in policies),
        ]

    @property
    def _filtered(self) -> str:
        return ", ".join(f"{database}.{ch_name(table)}" for database, table in self.filters)

    def xml(self, password: str) -> str:
        root = Element("clickhouse")
        profile = SubElement(SubElement(root, "profiles"), self.user)
        for name, value in (_SETTINGS | dict.fromkeys(self.switched_off, "0")).items():
            SubElement(profile, name).text = value
        constraints = SubElement(profile, "constraints")
        for names, constraint in ((self.switched_off, "const"), (_CHANGEABLE, "changeable_in_readonly")):
            for name in names:
                SubElement(SubElement(constraints, name), constraint)
        user = SubElement(SubElement(root, "users"), self.user)
        SubElement(user, "password_sha256_hex").text = password_hash(password)
        SubElement(user, "profile").text = self.user
        SubElement(user, "default_database").text = self.database
        grants = SubElement(user, "grants")
        SubElement(grants, "query").text = f"GRANT {_selects([*self.readable, *_CATALOG])}"
        if self.hidden:
            SubElement(grants, "query").text = f"REVOKE {_selects(self.hidden)}"
        databases = SubElement(user, "databases")
        for (database, table), condition in self.filters.items():
            place = SubElement(SubElement(databases, "database", name=database), "table", name=table)
            SubElement(place, "filter").text = condition
        return tostring(root, "unicode").translate(_NOT_XML)


def reader(user: str, databases: Sequence[str], *, more: Sequence[str] = (), but: Sequence[str] = ()) -> Login:
    """A login for all tenants. Of the ledger it sees what views consult: receipts of closes, and labels of enums."""
    return Login(
        user,
        databases[0],
        readable=[f"{database}.*" for database in (*databases, *more)],
        hidden=[*(f"{name}.{table}" for name in databases for table in _PRIVATE), *(f"{name}.*" for name in but)],
        filters={(database, LEDGER): "kind IN ('close', 'traits')" for database in databases},
    )


def embedded_reader(database: str) -> Login:
    """Nobody can grant it more, so it also reads dbt's custom schemas, whose names begin with the database's."""
    databases = [database, f"{database}_local"]
    return reader(READER, databases, more=[f"{database}_*"], but=[f"{name}_replaced_*" for name in databases])


def password_hash(password: str) -> str:
    return hashlib.sha256(password.encode()).hexdigest()


def _selects(tables: Sequence[str]) -> str:
    return ", ".join(f"SELECT ON {table}" for table in tables)


def _literal(value: str) -> str:
    return value if value.isdigit() else ch_text(value)
