"""Indexing into OpenSearch, and queries.

| module | job |
| --- | --- |
| `indexer` | the consumer loop: poll, write, dead-letter, commit; its metrics and health checks |
| `documents` | converts an output record to an index operation |
| `writer` | orders operations against the stored versions, and applies them |
| `deletions` | cascades a deletion to reposts, edited versions and an account's posts |
| `repair` | writes a mention's latest version to the output topics again if a superseded record follows it |
| `store` | lookups, bulk requests and searches, retried while the cluster is unavailable |
| `schema` | the index template, index creation and the mapping migration |
| `client` | the opensearch-py client and error classification |
| `queries` | the queries of `mentionflow search` |
"""
