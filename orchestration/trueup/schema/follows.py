"""What a live extract follows."""

from pydantic import BaseModel, ConfigDict


class Followed(BaseModel):
    model_config = ConfigDict(frozen=True)

    relation: str
