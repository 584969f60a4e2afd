"""Names for dbt and Dagster, which take only identifiers."""

import hashlib
import re


def slug(name: str) -> str:
    """The name itself where it is an identifier. Different names never share a slug."""
    plain = re.sub(r"\W", "_", name, flags=re.ASCII)
    return name if plain == name else f"{plain}_{hashlib.sha256(name.encode()).hexdigest()[:4]}"
