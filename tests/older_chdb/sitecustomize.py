"""Makes up for what older chDB wheels lack and a server of their release has. It acts only in the engine's process."""

import re
import sys
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace

if "trueup.local.engine_server" in sys.orig_argv:
    import chdb

    class Result:
        def __init__(self, result):
            self._result = result

        def __getattr__(self, name):
            return getattr(self._result, name)

        def rows_written(self):
            return 0

    class Connection:
        def __init__(self, address, connect=chdb.connect):
            self._connection = connect(address)
            self.close = self._connection.close

        def query(self, sql, *arguments, **options):
            """They never remove a dropped table's files, so SYNC would wait for ever."""
            return Result(self._connection.query(re.sub(r"^(DROP .*) SYNC$", r"\1", sql), *arguments, **options))

        @contextmanager
        def send_insert(self, insert, format_name):
            with tempfile.NamedTemporaryFile() as file:

                def finish():
                    file.flush()
                    self._connection.query(f"{insert} FROM INFILE '{file.name}' FORMAT {format_name}")
                    return SimpleNamespace(rows_written=0)

                yield SimpleNamespace(append=file.write, finish=finish)

    chdb.connect = Connection
