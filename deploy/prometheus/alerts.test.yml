# promtool test rules alerts.test.yml
# Each case lists every alert that fires, so the series beside the faulty one show what must stay quiet.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: no worker is known at all
    interval: 1m
    input_series: []
    promql_expr_test:
      - expr: &firing max by (alertname, instance, job) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - {value: 1, labels: '{alertname="MentionflowDown", job="mentionflow-worker"}'}

  - name: what is down for long, and not what restarts
    interval: 1m
    input_series:
      - &up {series: 'up{job="mentionflow-worker", instance="well"}', values: 1x300}
      - {series: 'up{job="mentionflow-worker", instance="restarts"}', values: 1x6 0x2 1x5}
      - {series: 'up{job="mentionflow-indexer", instance="gone"}', values: 1 0x20}
      - {series: 'up{job="another"}', values: 0x20}
      - {series: 'mentionflow_process_up{job="mentionflow-worker", instance="frozen", process="1"}', values: 0x20}
      - {series: 'mentionflow_broker_up{job="cut-off"}', values: 1x5 0x10}
      - {series: 'mentionflow_broker_up{job="well"}', values: 1x20}
      - {series: 'mentionflow_index_waiting{job="full"}', values: 0 1x20}
      - {series: 'mentionflow_index_waiting{job="brief"}', values: 0x7 1x2 0x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
        exp_samples:
          - {value: 1, labels: '{alertname="MentionflowDown", job="mentionflow-indexer", instance="gone"}'}
          - {value: 1, labels: '{alertname="MentionflowDown", job="mentionflow-worker", instance="frozen"}'}
          - {value: 1, labels: '{alertname="MentionflowKafkaUnreachable", job="cut-off"}'}
          - {value: 1, labels: '{alertname="MentionflowIndexWaiting", job="full"}'}

  - name: a stall and a growing backlog, and not a quiet topic or a backlog that shrinks
    interval: 1m
    input_series:
      - *up
      - {series: 'mentionflow_lag{job="stalled"}', values: 10x30}
      - {series: 'mentionflow_mentions_total{job="stalled"}', values: 500x30}
      - {series: 'mentionflow_lag{job="quiet"}', values: 0x30}
      - {series: 'mentionflow_mentions_total{job="quiet"}', values: 500x30}
      - {series: 'mentionflow_lag{job="slow"}', values: 0+10000x30}
      - {series: 'mentionflow_mentions_total{job="slow"}', values: 0+9000x30}
      - {series: 'mentionflow_lag{job="catching-up"}', values: 900000-10000x30}
      - {series: 'mentionflow_mentions_total{job="catching-up"}', values: 0+20000x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - {value: 1, labels: '{alertname="MentionflowStalled", job="stalled"}'}
          - {value: 1, labels: '{alertname="MentionflowFallingBehind", job="slow"}'}

  - name: records lost while running or before the first scrape, and not long ago
    interval: 1m
    input_series:
      - *up
      - {series: 'mentionflow_lost_offsets_total{job="running"}', values: 0x100 7x30}
      - {series: 'mentionflow_lost_offsets_total{job="started"}', values: _x100 7x30}
      - {series: 'mentionflow_lost_offsets_total{job="long-ago"}', values: 7x130}
      - {series: 'mentionflow_lost_offsets_total{job="none"}', values: _x100 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 110m
        exp_samples:
          - {value: 1, labels: '{alertname="MentionflowRecordsLost", job="running"}'}
          - {value: 1, labels: '{alertname="MentionflowRecordsLost", job="started"}'}

  - name: bad records, and workers that disagree
    interval: 1m
    input_series:
      - *up
      - {series: 'mentionflow_mentions_total{job="many", outcome="enriched"}', values: 0+1000x30}
      - {series: 'mentionflow_mentions_total{job="many", outcome="dead-letter"}', values: 0+50x30}
      - {series: 'mentionflow_mentions_total{job="few", outcome="enriched"}', values: 0+1000x30}
      - {series: 'mentionflow_mentions_total{job="few", outcome="dead-letter"}', values: 0+1x30}
      - {series: 'mentionflow_index_records_total{job="refused", outcome="dead-letter"}', values: 0+5x30}
      - {series: 'mentionflow_changes_total{job="new", outcome="skipped"}', values: 0x15 1x15}
      - {series: 'mentionflow_changes_total{job="old", outcome="skipped"}', values: 3x30}
      - {series: 'mentionflow_knowledge_info{job="catalogs", instance="a", kind="catalog", version="1"}', values: 1x30}
      - {series: 'mentionflow_knowledge_info{job="catalogs", instance="b", kind="catalog", version="2"}', values: 1x30}
      - {series: 'mentionflow_model_info{job="models", instance="a", language="en", checksum="1"}', values: 1x30}
      - {series: 'mentionflow_model_info{job="models", instance="b", language="en", checksum="2"}', values: 1x30}
      - {series: 'mentionflow_model_info{job="alike", instance="a", language="en", checksum="1"}', values: 1x30}
      - {series: 'mentionflow_model_info{job="alike", instance="b", language="en", checksum="1"}', values: 1x30}
      - {series: 'mentionflow_model_info{job="alike", instance="b", language="nl", checksum="3"}', values: 1x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="MentionflowDeadLetters", job="many"}'}
          - {value: 1, labels: '{alertname="MentionflowDeadLetters", job="refused"}'}
          - {value: 1, labels: '{alertname="MentionflowChangesSkipped", job="new"}'}
          - {value: 1, labels: '{alertname="MentionflowVersionsDiffer", job="catalogs"}'}
          - {value: 1, labels: '{alertname="MentionflowVersionsDiffer", job="models"}'}

  - name: drift, and not a steady share or a trickle
    interval: 1m
    input_series:
      - *up
      - {series: 'mentionflow_words_total{job="drifts"}', values: 0+1000x300}
      - {series: 'mentionflow_unknown_words_total{job="drifts"}', values: 0+20x200 4100+100x99}
      - {series: 'mentionflow_entities_total{job="drifts"}', values: 0+100x300}
      - {series: 'mentionflow_unsure_entities_total{job="drifts"}', values: 0+10x200 2060+60x99}
      - {series: 'mentionflow_words_total{job="steady"}', values: 0+1000x300}
      - {series: 'mentionflow_unknown_words_total{job="steady"}', values: 0+100x300}
      - {series: 'mentionflow_entities_total{job="steady"}', values: 0+100x300}
      - {series: 'mentionflow_unsure_entities_total{job="steady"}', values: 0+60x300}
      - {series: 'mentionflow_words_total{job="trickle"}', values: 0+10x300}
      - {series: 'mentionflow_unknown_words_total{job="trickle"}', values: 0+1x200 205+5x99}
    promql_expr_test:
      - expr: *firing
        eval_time: 260m
        exp_samples:
          - {value: 1, labels: '{alertname="MentionflowUnknownWordsRising", job="drifts"}'}
          - {value: 1, labels: '{alertname="MentionflowUnsureEntitiesRising", job="drifts"}'}
