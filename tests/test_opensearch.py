"""`trueup logs serve`, through opensearch-py, against a plain scan."""

import random
from collections import Counter

import pytest
from dotenv import dotenv_values
from opensearchpy import AuthenticationException, NotFoundError, OpenSearch, RequestError

from harness import Project, wait_for
from logs import START, Logs, flat, has, time_of
from trueup.local.processes import free_port

pytestmark = pytest.mark.xdist_group("opensearch")
HOUR_TWO = int(START.timestamp() * 1000) + 3_600_000
QUERIES = [
    ({"term": {"level.keyword": "warn"}}, lambda line: line["level"] == "warn"),
    ({"terms": {"http.status": [404, 500]}}, lambda line: flat(line).get("http.status") in (404, 500)),
    ({"range": {"n": {"gt": 9, "lte": 100}}}, lambda line: 9 < line["n"] <= 100),
    ({"range": {"timestamp": {"gte": HOUR_TWO, "format": "epoch_millis"}}}, lambda line: time_of(line).hour >= 1),
    ({"range": {"timestamp": {"lte": "2026-03-01", "lt": "now-1d/d"}}}, lambda line: True),
    ({"match": {"message": "timeout ZÜRICH"}}, lambda line: has(line, "timeout") or has(line, "zürich")),
    ({"match": {"message": {"query": "a user", "operator": "and"}}}, lambda line: has(line, "a") and has(line, "user")),
    ({"match_phrase": {"message": "7 error"}}, lambda line: has(line, "7", "error")),
    (
        {"multi_match": {"query": "error", "fields": ["message", "lev*"]}},
        lambda line: has(line, "error") or line["level"] == "error",
    ),
    (
        {"query_string": {"query": "timeout user -level:info"}},
        lambda line: (has(line, "timeout") or has(line, "user")) and line["level"] != "info",
    ),
    ({"query_string": {"query": "n:[5 TO 9}"}}, lambda line: 5 <= line["n"] < 9),
    (
        {
            "bool": {
                "filter": {"exists": {"field": "http.status"}},
                "must_not": [{"term": {"level": "info"}}],
                "should": [{"term": {"n": 1}}],
            }
        },
        lambda line: "http" in line and line["level"] != "info",
    ),
]


@pytest.fixture(scope="module")
def served(tmp_path_factory, postgres):
    project, rng, port = (
        Project(tmp_path_factory.mktemp("served") / "workspace", postgres.url()),
        random.Random(1),
        free_port(),
    )
    logs = Logs(project.root)
    logs.write(logs.random_lines(rng, 200))
    logs.api.compact()
    logs.write([line | {"timestamp": START.isoformat()} for line in logs.random_lines(rng, 30)])
    server = project.spawn("logs", "serve", "--port", port)
    wait_for(lambda: "Serving" in server.log.read_text(), "the server")
    logs.url = f"http://127.0.0.1:{port}"
    logs.client = OpenSearch(
        logs.url, http_auth=("any", dotenv_values(project.root / ".env")["TRUEUP_LOGS_TOKEN"]), timeout=60
    )
    yield logs
    project.close()


def test_each_query_gives_the_lines_of_a_scan(served):
    body = [part for query, _ in QUERIES for part in ({"index": "app"}, {"query": query, "size": 500})]
    for (query, holds), answer in zip(QUERIES, served.client.msearch(body=body)["responses"], strict=True):
        wanted = sorted(line["n"] for line in served.lines if holds(line))
        assert wanted and sorted(hit["_source"]["n"] for hit in answer["hits"]["hits"]) == wanted, query
        assert answer["hits"]["total"] == {"value": len(wanted), "relation": "eq"}


@pytest.mark.parametrize("sort", [[{"timestamp": "asc"}], [{"level": {"order": "desc"}}, {"n": "asc"}], ["late0"]])
def test_search_after_pages_through_ties_and_missing_values(served, sort):
    body, seen = {"sort": sort, "size": 23, "track_total_hits": False}, []
    while hits := served.client.search(index="app", body=body)["hits"]["hits"]:
        seen += [hit["_source"] for hit in hits]
        body["search_after"] = hits[-1]["sort"]
    assert sorted(line["n"] for line in seen) == list(range(len(served.lines)))
    if "level" in sort[0]:
        assert seen == sorted(sorted(seen, key=lambda line: line["n"]), key=lambda line: line["level"], reverse=True)
    elif "timestamp" in sort[0]:
        assert seen == sorted(seen, key=time_of)


def test_nested_aggregations_field_caps_and_refusals(served):
    bounds = {"min": HOUR_TWO, "max": HOUR_TWO + 3 * 3_600_000}
    histogram = {"date_histogram": {"field": "timestamp", "calendar_interval": "1h", "extended_bounds": bounds}}
    aggs = {"levels": {"terms": {"field": "level", "size": 2}, "aggs": {"hours": histogram}}}
    levels = served.client.search(index="app", body={"size": 0, "aggs": aggs})["aggregations"]["levels"]
    top = Counter(line["level"] for line in served.lines).most_common(3)
    assert [(each["key"], each["doc_count"]) for each in levels["buckets"]] == top[:2]
    assert levels["sum_other_doc_count"] == top[2][1]
    hours = Counter(time_of(line).hour for line in served.lines if line["level"] == top[0][0])
    assert [each["doc_count"] for each in levels["buckets"][0]["hours"]["buckets"]] == [hours[n] for n in range(5)]

    fields = served.client.field_caps(index="app", params={"fields": "*"})["fields"]
    assert [next(iter(fields[name])) for name in ("timestamp", "message", "level", "n")] == [
        "date",
        "text",
        "keyword",
        "long",
    ]
    for body, name in (
        ({"query": {"fuzzy": {"message": "eror"}}}, "fuzzy"),
        ({"query": {"match": {"message": {"query": "a", "fuzziness": 1}}}}, "fuzziness"),
        ({"aggs": {"a": {"avg": {"field": "n"}}}}, "avg"),
        ({"highlight": {}}, "highlight"),
        ({"size": "many"}, "malformed"),
    ):
        with pytest.raises(RequestError, match=name):
            served.client.search(index="app", body=body)
    with pytest.raises(NotFoundError):
        served.client.search(index="other")
    with pytest.raises(AuthenticationException):
        OpenSearch(served.url, http_auth=("any", "wrong")).search(index="app")
