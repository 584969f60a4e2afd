"""A read-only ClickHouse login, as statements for a server and as a users file for the embedded engine."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element, SubElement, tostring


@dataclass(frozen=True)
class Login:
    user: str
    password: str = field(repr=False)
    database: str
    grants: tuple[str, ...]
    """GRANT and REVOKE statements that name no user."""
    filters: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """The condition of a row policy, by database and table."""
    settings: Mapping[str, str] = field(default_factory=dict)

    def xml(self) -> str:
        root = Element("clickhouse")
        profile = SubElement(SubElement(root, "profiles"), self.user)
        for name, value in self.settings.items():
            SubElement(profile, name).text = value
        user = SubElement(SubElement(root, "users"), self.user)
        SubElement(user, "password_sha256_hex").text = password_hash(self.password)
        SubElement(user, "profile").text = self.user
        SubElement(user, "default_database").text = self.database
        grants = SubElement(user, "grants")
        for grant in self.grants:
            SubElement(grants, "query").text = grant
        databases = SubElement(user, "databases")
        for (database, table), condition in self.filters.items():
            place = SubElement(SubElement(databases, "database", name=database), "table", name=table)
            SubElement(place, "filter").text = condition
        return tostring(root, "unicode")


def password_hash(password: str) -> str:
    return hashlib.sha256(password.encode()).hexdigest()
