# Each figure covers one version's last hour, over all servers. convserve score applies the same limits to a job.
groups:
  - name: convserve
    rules:
      - record: version:convserve_samples:increase1h
        expr: sum by (model_name, model_version) (increase(convserve_confidence_count[1h]))

      - record: version:convserve_confidence:mean1h
        expr: |
          sum by (model_name, model_version) (increase(convserve_confidence_sum[1h]))
            / version:convserve_samples:increase1h

      - record: version:convserve_unfamiliar:ratio1h
        expr: |
          sum by (model_name, model_version) (increase(convserve_unfamiliar_total[1h]))
            / version:convserve_samples:increase1h

      - record: label:convserve_predictions:ratio1h
        expr: |
          sum by (model_name, model_version, label) (increase(convserve_predictions_total[1h]))
            / ignoring (label) group_left
          sum by (model_name, model_version) (increase(convserve_predictions_total[1h]))

      # This share of the answers would have to change for the mix to be training's.
      - record: version:convserve_label_mix_moved:ratio1h
        expr: |
          sum by (model_name, model_version) (abs(
            label:convserve_predictions:ratio1h
              - max by (model_name, model_version, label) (convserve_training_label_share)
          )) / 2

      - record: version:convserve_comparisons:increase1h
        expr: sum by (model_name, model_version) (increase(convserve_comparisons_total{outcome!="skipped"}[1h]))

      - record: version:convserve_agreement:ratio1h
        expr: |
          sum by (model_name, model_version) (increase(convserve_comparisons_total{outcome="agreed"}[1h]))
            / version:convserve_comparisons:increase1h

      - alert: ConvserveConfidenceFell
        expr: |
          max by (model_name, model_version) (convserve_validation_confidence)
            - version:convserve_confidence:mean1h > 0.1
          and version:convserve_samples:increase1h >= 200
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            The mean confidence of {{ $labels.model_name }}:{{ $labels.model_version }} is
            {{ $value | humanizePercentage }} below that of its validation.

      - alert: ConvserveUnfamiliarInput
        expr: version:convserve_unfamiliar:ratio1h > 0.1 and version:convserve_samples:increase1h >= 200
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $value | humanizePercentage }} of the input of {{ $labels.model_name }}:{{ $labels.model_version }}
            is unlike its training data.

      # The root allows for chance, which moves the mix more with many labels and few samples.
      - alert: ConvserveLabelMixMoved
        expr: |
          version:convserve_label_mix_moved:ratio1h > 0.2 + 0.5 * sqrt(
            count by (model_name, model_version) (label:convserve_predictions:ratio1h)
              / version:convserve_samples:increase1h
          )
          and version:convserve_samples:increase1h >= 200
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: >-
            The answers of {{ $labels.model_name }}:{{ $labels.model_version }} are
            {{ $value | humanizePercentage }} away from the mix of labels that it was trained on.

      - alert: ConvserveTrialDisagrees
        expr: |
          version:convserve_agreement:ratio1h < 0.9
          and version:convserve_comparisons:increase1h >= 200
          and on (model_name, model_version) convserve_trial_share
        for: 15m
        labels: { severity: info }
        annotations:
          summary: >-
            {{ $labels.model_name }}:{{ $labels.model_version }} agrees with the default on only
            {{ $value | humanizePercentage }} of samples.
