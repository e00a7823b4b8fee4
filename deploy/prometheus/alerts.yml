groups:
  - name: mentionflow
    rules:
      - alert: MentionflowDown
        expr: up{job=~"mentionflow-.+"} == 0 or absent(up{job="mentionflow-worker"}) or mentionflow_process_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A worker or an indexer does not answer. Read its log.

      - alert: MentionflowKafkaUnreachable
        expr: min by (job) (mentionflow_broker_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Kafka does not answer. Restarting mentionflow will not help.

      - alert: MentionflowStalled
        expr: |
          sum by (job, instance, process) (mentionflow_lag) > 0
          and sum by (job, instance, process) (rate(mentionflow_mentions_total[2m])) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A worker has records waiting and delivers none. Restart it.

      - alert: MentionflowFallingBehind
        expr: |
          sum by (topic, job) (mentionflow_lag) > 50000
          and sum by (topic, job) (mentionflow_lag) > sum by (topic, job) (mentionflow_lag offset 10m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The backlog is large and growing. Add processes, up to one for each partition.

      # A process usually finds the loss right after it starts, before its first scrape, where increase() sees nothing.
      - alert: MentionflowRecordsLost
        expr: |
          increase(mentionflow_lost_offsets_total[1h]) > 0
          or (mentionflow_lost_offsets_total > 0 unless mentionflow_lost_offsets_total offset 1h)
        labels: {severity: critical}
        annotations:
          summary: Retention removed records before they were read, possibly deletions. The log names the offsets.

      - alert: MentionflowDeadLetters
        expr: |
          sum by (job) (rate({__name__=~"mentionflow_(mentions|index_records)_total", outcome="dead-letter"}[10m]))
          / sum by (job) (rate({__name__=~"mentionflow_(mentions|index_records)_total"}[10m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of records are dead letters. See why with `mentionflow tail dead-letter`.

      - alert: MentionflowIndexWaiting
        expr: max by (job) (mentionflow_index_waiting) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: OpenSearch is away or full. The mentions wait in Kafka for as long as it retains them.

      - alert: MentionflowChangesSkipped
        expr: max by (job, kind) (increase(mentionflow_changes_total{outcome="skipped"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A catalog or feedback record was unusable. The workers' log gives its offset.

      - alert: MentionflowVersionsDiffer
        expr: |
          count by (job, kind) (count by (job, kind, version) (mentionflow_knowledge_info)) > 1
          or count by (job, language) (count by (job, language, checksum) (mentionflow_model_info)) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Workers hold different models, catalogs or corrections, so their results differ.

      # Both compare an hour with the day before it, and need enough text for the share to mean something.
      - alert: MentionflowUnknownWordsRising
        expr: |
          sum by (job, language) (rate(mentionflow_unknown_words_total[1h]))
            / sum by (job, language) (rate(mentionflow_words_total[1h]))
          > 1.5 * sum by (job, language) (rate(mentionflow_unknown_words_total[1d] offset 1h))
            / sum by (job, language) (rate(mentionflow_words_total[1d] offset 1h))
          and sum by (job, language) (increase(mentionflow_words_total[1h])) > 10000
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Unknown words are up by half. Look for a new source, language or brand.

      - alert: MentionflowUnsureEntitiesRising
        expr: |
          sum by (job) (rate(mentionflow_unsure_entities_total[1h])) / sum by (job) (rate(mentionflow_entities_total[1h]))
          > 1.5 * sum by (job) (rate(mentionflow_unsure_entities_total[1d] offset 1h))
            / sum by (job) (rate(mentionflow_entities_total[1d] offset 1h))
          and sum by (job) (increase(mentionflow_entities_total[1h])) > 1000
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Unsure entities are up by half. New names may belong in the catalog.
