"""A login that has the ClickHouse grants of docs/security.md, and no others."""

import re
import secrets
from xml.sax.saxutils import escape

from harness import GRANTED_USER, blocks
from trueup.local import engine
from trueup.local.logins import password_hash
from trueup.local.processes import write_private


def documented(*purposes):
    """Those that Trueup always needs, and those under the comments that begin with one of these words."""
    _, always, others = blocks("docs/security.md", "sql")[:3]
    chosen = (part for part in others.split("-- ") if part.startswith(purposes))
    return re.findall(r"^(GRANT .*) TO trueup;", "".join([always, *chosen]), re.M)


def on_test_databases(*purposes):
    return [re.sub(r" analytics\w*\*?\.", " test_*.", grant) for grant in documented(*purposes)]


def add_login(state, grants, profile=""):
    """The engine there has it from its next start. Its password is that of the engine's own login."""
    password = state / "clickhouse" / "password"
    if not password.exists():
        write_private(password, secrets.token_hex(16))
    user = f"""
        <password_sha256_hex>{password_hash(password.read_text())}</password_sha256_hex>
        <profile>{GRANTED_USER}</profile>
        <grants>{"".join(f"<query>{escape(grant)}</query>" for grant in grants)}</grants>
    """
    parts = (
        f"<{tag}><{GRANTED_USER}>{text}</{GRANTED_USER}></{tag}>"
        for tag, text in (("profiles", profile), ("users", user))
    )
    write_private(password.with_name("users.d") / "granted.xml", f"<clickhouse>{''.join(parts)}</clickhouse>")


def url_of(state):
    """Of that login. This starts the engine."""
    at = engine.ensure_running(state)
    return f"http://{GRANTED_USER}:{at.password}@{at.host}:{at.port}"
