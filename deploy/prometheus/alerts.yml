# Alerts group by application and shard, not by instance, so a shard that moves keeps its alert.
# `namespace` keeps two environments apart where that label exists, and changes nothing where it does not.
groups:
  - name: occfm-running
    rules:
      - alert: OccfmNoWorkers
        expr: |
          group by (namespace, application) (last_over_time(occfm_info[1d]))
          unless group by (namespace, application) (occfm_info)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.application }} has no worker that answers."
          runbook: docs/guides/runbook.md#occfmnoworkers

      - alert: OccfmWorkerDown
        expr: up{job=~".*occfm.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The worker or server at {{ $labels.instance }} cannot be scraped."
          runbook: docs/guides/runbook.md#occfmworkerdown

      - alert: OccfmShardUnassigned
        expr: max by (namespace, application, shard) (occfm_shard_assigned) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No worker runs shard {{ $labels.shard }} of {{ $labels.application }}."
          runbook: docs/guides/runbook.md#occfmshardunassigned

      - alert: OccfmBreakerTripped
        expr: max by (namespace, application, shard) (occfm_shard_phase{phase="paused"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.application }} has paused: bad records, or a full disk."
          runbook: docs/guides/runbook.md#occfmbreakertripped

      - alert: OccfmNoProgress
        # An outage of the broker or the registry explains it, and has its own alert.
        expr: |
          max by (namespace, application, shard) (occfm_shard_phase{phase="stalled"}) == 1
          unless on (namespace, application) occfm_outage{system!="store"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.application }} has records to read, and reads none."
          runbook: docs/guides/runbook.md#occfmnoprogress

      - alert: OccfmOutage
        expr: max by (namespace, application, system) (occfm_outage) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.application }} cannot reach its {{ $labels.system }}."
          runbook: docs/guides/runbook.md#occfmoutage

      - alert: OccfmWorkerStalled
        expr: occfm_loop_age_seconds > 120
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A loop at {{ $labels.instance }} has hung for {{ $value | humanizeDuration }}."
          runbook: docs/guides/runbook.md#occfmworkerstalled

      - alert: OccfmRecoverySlow
        expr: max by (namespace, application, shard) (occfm_shard_phase{phase="recovering"}) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.application }} has been recovering for 10 minutes."
          runbook: docs/guides/runbook.md#occfmrecoveryslow

      - alert: OccfmShardFlapping
        # A restarted process counts from zero again, so its own counter would never show a crash loop.
        expr: |
          changes((max by (namespace, application, shard) (occfm_shard_start_timestamp_seconds))[1h:1m]) > 6
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.application }} restarted {{ $value }} times in an hour."
          runbook: docs/guides/runbook.md#occfmshardflapping

  - name: occfm-current
    rules:
      - alert: OccfmLagging
        expr: max by (namespace, application, shard, input) (occfm_lag_seconds) > 60
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Shard {{ $labels.shard }} of {{ $labels.application }} is {{ $value | humanizeDuration }}
            behind its {{ $labels.input }}.
          runbook: docs/guides/runbook.md#occfmlagging

      - alert: OccfmNoPredictions
        expr: sum by (namespace, application) (rate(occfm_predictions_total[5m])) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.application }} makes no predictions."
          runbook: docs/guides/runbook.md#occfmnopredictions

      - alert: OccfmDeadLetters
        expr: |
          sum by (namespace, application, shard) (rate(occfm_dead_letters_total[5m]))
          > 0.01 * sum by (namespace, application, shard) (
            rate(occfm_predictions_total[5m]) + rate(occfm_labels_total[5m])
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.application }} rejects over 1% of its records."
          runbook: docs/guides/runbook.md#occfmdeadletters

  - name: occfm-join
    rules:
      - alert: OccfmLabelsSilent
        # The engine reports silence by event time. It also shows as events with no outcomes, unless labels
        # are so rare that a quarter of an hour says nothing.
        expr: |
          max by (namespace, application, shard) (occfm_labels_silent) == 1
          or (
            sum by (namespace, application, shard) (
              rate(occfm_labels_total[15m]) + rate(occfm_examples_total[15m])
            ) == 0
            and sum by (namespace, application, shard) (rate(occfm_predictions_total[5m])) > 0
            unless max by (namespace, application, shard) (occfm_label_silence_limit_seconds) > 900
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.application }} gets events but no labels."
          runbook: docs/guides/runbook.md#occfmlabelssilent

      - alert: OccfmUnlearned
        # The worker judges this itself, so a short burst counts, and so does one before the first scrape.
        expr: max by (namespace, application, shard, cause) (occfm_unlearned_timestamp_seconds > 0) > time() - 900
        labels: {severity: warning}
        annotations:
          summary: >-
            Shard {{ $labels.shard }} of {{ $labels.application }} left many records unlearned: {{ $labels.cause }}.
          runbook: docs/guides/runbook.md#occfmunlearned

      - alert: OccfmWrongClock
        expr: sum by (namespace, application, input) (increase(occfm_retimed_records_total[10m])) > 100
        labels: {severity: warning}
        annotations:
          summary: "Many {{ $labels.input }} of {{ $labels.application }} are stamped ahead of the rest."
          runbook: docs/guides/runbook.md#occfmwrongclock

      - alert: OccfmInputsMisaligned
        expr: max by (namespace, application) (occfm_inputs_misaligned) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The input topics of {{ $labels.application }} have unequal partition counts."
          runbook: docs/guides/runbook.md#occfminputsmisaligned

      - alert: OccfmLabelsUnmatched
        expr: |
          sum by (namespace, application, shard) (
            rate(occfm_join_outcomes_total{outcome=~"unmatched_label|late_label"}[10m])
          )
          > 0.1 * sum by (namespace, application, shard) (rate(occfm_labels_total[10m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 10% of the labels of {{ $labels.application }}, shard {{ $labels.shard }}, find no event."
          runbook: docs/guides/runbook.md#occfmlabelsunmatched

      - alert: OccfmShedding
        expr: |
          sum by (namespace, application, shard) (
            rate(occfm_join_outcomes_total{outcome=~"shed_event|shed_label"}[5m])
          ) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The join of {{ $labels.application }}, shard {{ $labels.shard }}, is full and keeps a sample."
          runbook: docs/guides/runbook.md#occfmshedding

  - name: occfm-model
    rules:
      - alert: OccfmWorseThanLinear
        expr: |
          sum by (namespace, application) (increase(occfm_loss_total{predictor="model"}[30m]))
          > 1.02 * sum by (namespace, application) (increase(occfm_loss_total{predictor="linear"}[30m]))
          and sum by (namespace, application) (increase(occfm_examples_total[30m])) > 1000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The loss of {{ $labels.application }} is over 2% above the linear baseline's."
          runbook: docs/guides/runbook.md#occfmworsethanlinear

      - alert: OccfmWorseThanConstant
        expr: |
          sum by (namespace, application) (delta(occfm_regret{comparator="constant"}[30m])) > 0
          and sum by (namespace, application) (increase(occfm_examples_total[30m])) > 1000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A constant would predict better than {{ $labels.application }}."
          runbook: docs/guides/runbook.md#occfmworsethanconstant

      - alert: OccfmMiscalibrated
        # With 200 positives, predicted or observed, a ratio of 1.25 is three standard errors from 1.
        expr: |
          (
            sum by (namespace, application) (delta(occfm_lifetime_predicted[30m]))
            > clamp_min(1.25 * sum by (namespace, application) (delta(occfm_lifetime_observed[30m])), 200)
            or
            sum by (namespace, application) (delta(occfm_lifetime_observed[30m]))
            > clamp_min(1.25 * sum by (namespace, application) (delta(occfm_lifetime_predicted[30m])), 200)
          )
          and on (namespace, application) occfm_info{task="classification"}
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Predicted and observed positives of {{ $labels.application }} differ by over 25%."
          runbook: docs/guides/runbook.md#occfmmiscalibrated

      - alert: OccfmRangeMiscalibrated
        # With 200 positives, a ratio of 1.5 is five standard errors from 1. A young model's recent examples
        # still hold its first guesses.
        expr: |
          (
            sum by (namespace, application, range) (occfm_recent_predicted)
            > clamp_min(1.5 * sum by (namespace, application, range) (occfm_recent_observed), 200)
            or
            sum by (namespace, application, range) (occfm_recent_observed)
            > clamp_min(1.5 * sum by (namespace, application, range) (occfm_recent_predicted), 200)
          )
          and on (namespace, application) max by (namespace, application) (occfm_model_examples) > 200000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Where {{ $labels.application }} predicts {{ $labels.range }}, it is off by a factor of over 1.5."
          runbook: docs/guides/runbook.md#occfmrangemiscalibrated

      - alert: OccfmSegmentMiscalibrated
        # Among hundreds of values, chance needs more room: 1.25 with 400 positives is four standard errors.
        expr: |
          (
            sum by (namespace, application, segment, value) (increase(occfm_segment_predicted_total[1h]))
            > clamp_min(1.25 * sum by (namespace, application, segment, value) (increase(occfm_segment_observed_total[1h])), 400)
            or
            sum by (namespace, application, segment, value) (increase(occfm_segment_observed_total[1h]))
            > clamp_min(1.25 * sum by (namespace, application, segment, value) (increase(occfm_segment_predicted_total[1h])), 400)
          )
          and on (namespace, application) occfm_info{task="classification"}
        for: 30m
        labels: {severity: warning}
        annotations:
          # The value is users' text, which a receiver might take for markup. It is among the labels.
          summary: "In {{ $labels.application }}, a value of {{ $labels.segment }} is miscalibrated by over 25%."
          runbook: docs/guides/runbook.md#occfmsegmentmiscalibrated

      - alert: OccfmGuardTripped
        expr: max by (namespace, application, shard) (occfm_guard_tripped) == 1
        labels: {severity: critical}
        annotations:
          summary: "The stream of shard {{ $labels.shard }} of {{ $labels.application }} looks broken. Its log says how."
          runbook: docs/guides/runbook.md#occfmguardtripped

      - alert: OccfmModelFrozen
        expr: max by (namespace, application) (occfm_model_frozen) == 1
        for: 6h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.application }} has been frozen for six hours."
          runbook: docs/guides/runbook.md#occfmmodelfrozen

  - name: occfm-checkpoints
    rules:
      - alert: OccfmCheckpointStale
        # A shard that has just started has had no chance to write one yet, and an idle one has no need.
        expr: |
          max by (namespace, application, shard) (
            time() - (
              occfm_checkpoint_timestamp_seconds > occfm_shard_start_timestamp_seconds
              or occfm_shard_start_timestamp_seconds
            )
            > 3 * occfm_checkpoint_interval_seconds + 120
            and rate(occfm_predictions_total[15m]) > 0
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            Shard {{ $labels.shard }} of {{ $labels.application }} has written no checkpoint for
            {{ $value | humanizeDuration }}.
          runbook: docs/guides/runbook.md#occfmcheckpointstale

      - alert: OccfmStoreNotPruned
        expr: sum by (namespace, application) (increase(occfm_prune_failures_total[1h])) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.application }} cannot delete its old checkpoints."
          runbook: docs/guides/runbook.md#occfmstorenotpruned

      # The next two are counted during recovery, before the first scrape, where increase() cannot see them.
      - alert: OccfmCheckpointCorrupt
        expr: |
          max by (namespace, application, shard) (
            occfm_corrupt_checkpoints_total > 0 and time() - occfm_shard_start_timestamp_seconds < 3600
          )
        labels: {severity: warning}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.application }} passed over a corrupt checkpoint."
          runbook: docs/guides/runbook.md#occfmcheckpointcorrupt

      - alert: OccfmReplayMismatch
        expr: |
          max by (namespace, application, shard) (
            occfm_replay_mismatches_total > 0 and time() - occfm_shard_start_timestamp_seconds < 3600
          )
        labels: {severity: info}
        annotations:
          summary: "Shard {{ $labels.shard }} of {{ $labels.application }} replayed to slightly different scores."
          runbook: docs/guides/runbook.md#occfmreplaymismatch

  - name: occfm-serving
    rules:
      - alert: OccfmServedModelStale
        # With `--model` there is no interval, and the model is as old as it is meant to be.
        expr: |
          group by (namespace, application) (
            occfm_serve_model_age_seconds > 3 * occfm_serve_publish_interval_seconds + 60
            or occfm_serve_model_loaded == 0
          )
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "A server of {{ $labels.application }} has a stale model, or none."
          runbook: docs/guides/runbook.md#occfmservedmodelstale
