"""`archive('name')` in `trueup sql`: ClickHouse reads exactly the files that the stream has now."""

import re

from trueup.errors import TrueupError
from trueup.logs.manifest import live_paths
from trueup.logs.stream import stream_of
from trueup.quoting import ch_text
from trueup.workspace.folder import Workspace


def table_function(workspace: Workspace, name: str) -> str:
    stream = stream_of(workspace, name)
    bucket, paths = stream.bucket, live_paths(stream)
    if not paths:
        raise TrueupError(f"The archive of {name} is empty.")
    chosen = paths[0] if len(paths) == 1 else "{" + ",".join(paths) + "}"
    if bucket.folder:
        rows = f"file({ch_text(f'{bucket.folder}/{chosen}')}, 'Parquet')"
    else:
        url = (
            re.sub(r"^s3://", lambda _: f"{bucket.endpoint.rstrip('/')}/", bucket.url)
            if bucket.endpoint
            else bucket.url
        )
        keys = [
            bucket.keys[key] for key in ("access_key_id", "secret_access_key", "session_token") if key in bucket.keys
        ]
        rows = f"s3({', '.join(map(ch_text, [f'{url}/{chosen}', *keys, 'Parquet']))})"
    return f"(SELECT * EXCEPT (_tu_time, _tu_id) FROM {rows} SETTINGS schema_inference_mode = 'union')"
