version: 2

sources:
  - name: app
    schema: public
    description: The chat application's tables in Postgres.
    tables:
      - name: channels
        description: "Where messages are posted. Grain: one row for each channel."
        columns:
          - {name: id, description: The channel.}
          - {name: environment_id, description: The environment that it belongs to.}
          - {name: name, description: Its name.}
      - name: messages
        description: "Messages as they are now. Grain: one row for each message."
        columns:
          - {name: id, description: The message.}
          - {name: channel_id, description: The channel. A message does not know its environment.}
          - {name: author_id, description: Who wrote it. NULL for a message from the system.}
          - {name: body, description: The current text. NULL once the message is deleted.}
          - {name: created_at, description: When it was posted.}
          - {name: updated_at, description: "When it was last posted, edited or deleted."}
          - {name: deleted_at, description: When it was deleted.}
      - name: message_edits
        description: "What messages said before. Grain: one row for each edit."
        columns:
          - {name: id, description: The edit.}
          - {name: message_id, description: The message.}
          - {name: prior_body, description: The text from before this edit.}
          - {name: edited_at, description: When the edit was made.}

models:
  - name: message_events
    description: Each creation, edit and deletion of a message, rebuilt from the messages and their edits.
    columns:
      - name: event_id
        description: The event. There is one row for each.
        data_tests: [unique, not_null]
      - name: event_type
        description: created, edited or deleted.
      - name: environment_id
        description: The environment that is billed for it.
        data_tests: [not_null]
      - name: channel_id
        description: The message's channel.
      - name: message_id
        description: The message.
      - name: author_id
        description: The message's author. NULL for a message from the system.
      - name: text_length
        description: The characters of text that the event produced. NULL where that text is gone.
      - name: happened_at
        description: When it happened.
      - name: changed_at
        description: When the message last changed. An edit or a deletion changes its earlier events too.
      - name: edit_id
        description: The edit. NULL for the other events.

unit_tests:
  - name: each_event_has_the_length_that_it_produced
    model: message_events
    given:
      - input: source('app', 'channels')
        rows:
          - {id: 1, environment_id: 7}
      - input: source('app', 'messages')
        format: sql
        rows: |
          select id::bigint, 1 as channel_id, author_id::bigint, body, date '2026-01-01' + time '10:00' as created_at,
              now() as updated_at, deleted_at::timestamptz
          from (values (1, 5, repeat('x', 9), null), (2, null, null, '2026-01-02'), (3, 5, null, '2026-01-02'))
              as m (id, author_id, body, deleted_at)
      - input: source('app', 'message_edits')
        format: sql
        rows: |
          select id::bigint, message_id, repeat('x', n) as prior_body, date '2026-01-01' + at::time as edited_at
          from (values (1, 1, 47, '10:01'), (3, 1, 33, '10:02'), (2, 1, 40, '10:02'), (4, 3, 12, '10:05'))
              as e (id, message_id, n, at)
    expect:
      rows:
        - {event_id: created-1, environment_id: 7, author_id: 5, text_length: 47}
        - {event_id: edited-1, environment_id: 7, author_id: 5, text_length: 40}
        - {event_id: edited-2, environment_id: 7, author_id: 5, text_length: 33}
        - {event_id: edited-3, environment_id: 7, author_id: 5, text_length: 9}
        - {event_id: created-2, environment_id: 7, author_id: null, text_length: null}
        - {event_id: deleted-2, environment_id: 7, author_id: null, text_length: null}
        - {event_id: created-3, environment_id: 7, author_id: 5, text_length: 12}
        - {event_id: edited-4, environment_id: 7, author_id: 5, text_length: null}
        - {event_id: deleted-3, environment_id: 7, author_id: 5, text_length: null}
