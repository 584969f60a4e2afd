# Written by `trueup plan`, which overwrites any edit.
version: 2
sources:
- name: trueup
  schema: '{{ target.schema }}'
  description: The tables and rollups that Trueup keeps in ClickHouse. A plain SELECT on any is right.
  tables:
  - name: subscriptions
    identifier: subscriptions
    description: 'What each account pays by the month.


      The current rows of public.subscriptions in app. Grain: one row for each id.'
    config:
      meta:
        dagster:
          asset_key:
          - clickhouse
          - subscriptions
    columns:
    - name: id
      description: The subscription.
      data_type: Int32
    - name: account_id
      description: Who pays.
      data_type: Int32
    - name: plan
      description: starter or pro.
      data_type: String
    - name: status
      description: active or cancelled.
      data_type: String
    - name: mrr
      description: Its monthly recurring revenue, in dollars.
      data_type: Decimal(8, 2)
  - name: subscriptions_history
    identifier: subscriptions_history
    description: 'The past of subscriptions. Grain: one row for each committed version of plan, status, mrr.'
    config:
      meta:
        dagster:
          asset_key:
          - clickhouse
          - subscriptions_history
    columns:
    - name: id
      description: The subscription.
      data_type: Int32
    - name: account_id
      description: Who pays.
      data_type: Nullable(Int32)
    - name: plan
      description: starter or pro.
      data_type: Nullable(String)
    - name: status
      description: active or cancelled.
      data_type: Nullable(String)
    - name: mrr
      description: Its monthly recurring revenue, in dollars.
      data_type: Nullable(Decimal(8, 2))
    - name: valid_from
      description: When the version was committed.
      data_type: DateTime64(6, 'UTC')
    - name: valid_to
      description: When it was replaced or deleted. NULL for the current version.
      data_type: Nullable(DateTime64(6, 'UTC'))
    - name: exact
      description: False if valid_from is only when Trueup saw the version.
      data_type: Bool
models:
- name: stg_subscriptions
  description: 'What each account pays by the month.


    The current rows of public.subscriptions in app. Grain: one row for each id.'
  columns:
  - name: id
    description: The subscription.
    data_type: Int32
  - name: account_id
    description: Who pays.
    data_type: Int32
  - name: plan
    description: starter or pro.
    data_type: String
  - name: status
    description: active or cancelled.
    data_type: String
  - name: mrr
    description: Its monthly recurring revenue, in dollars.
    data_type: Decimal(8, 2)
