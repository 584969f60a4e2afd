"""Where workers run: in this process, or on AWS Lambda."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

from trueup.errors import TransientError, TrueupError
from trueup.logs.stream import Stream
from trueup.logs.worker import handler
from trueup.workspace.folder import Workspace

Invoke = Callable[[dict[str, Any]], dict[str, Any]]
_LASTING = (
    "ResourceNotFoundException",
    "AccessDeniedException",
    "UnrecognizedClientException",
    "InvalidSignatureException",
)


def pool_of(workspace: Workspace, stream: Stream) -> tuple[Invoke, int]:
    """How to run a task, and how many of one query's run at once by default."""
    function = workspace.expand(workspace.declaration.archive.lambda_function or "", "archive", "lambda_function")
    if not function:
        return partial(handler, bucket=stream.bucket), 4
    if stream.bucket.folder:
        raise workspace.file.error(("archive", "lambda_function"), "Lambda cannot read a folder. Set `url` to s3://...")
    return _Lambda(function, stream.bucket.keys, workspace.variable("AWS_ENDPOINT_URL_LAMBDA")), 32


class _Lambda:
    def __init__(self, function: str, keys: dict[str, str], endpoint: str) -> None:
        import boto3
        from botocore.config import Config

        self._function = function
        self._client = boto3.Session(
            *(keys.get(name) for name in ("access_key_id", "secret_access_key", "session_token")),
            region_name=keys.get("region", "us-east-1"),
        ).client(
            "lambda",
            endpoint_url=endpoint or None,
            config=Config(read_timeout=900, max_pool_connections=64, retries={"total_max_attempts": 1}),
        )

    def __call__(self, task: dict[str, Any]) -> dict[str, Any]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            response = self._client.invoke(FunctionName=self._function, Payload=json.dumps(task).encode())
            answer: dict[str, Any] = json.loads(response["Payload"].read())
        except (BotoCoreError, ClientError) as error:
            if any(code in str(error) for code in _LASTING):
                raise TrueupError(f"Lambda refused: {error}. Check archive.lambda_function and the AWS keys.") from None
            raise TransientError(f"Lambda did not answer: {error}.") from None
        if response.get("FunctionError"):
            raise TransientError(f"The Lambda function failed: {str(answer.get('errorMessage'))[:300]}.")
        return answer
