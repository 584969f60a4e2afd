-- Postgres SQL. Each row carries the keys of its message, its channel and its edit, and each of them reaches an index.
with events as (
    select
        'created-' || id as event_id,
        'created' as event_type,
        id as message_id,
        null::bigint as edit_id,
        created_at as happened_at
    from {{ source('app', 'messages') }}
    union all
    select
        'edited-' || id as event_id,
        'edited' as event_type,
        message_id,
        id as edit_id,
        edited_at as happened_at
    from {{ source('app', 'message_edits') }}
    union all
    select
        'deleted-' || id as event_id,
        'deleted' as event_type,
        id as message_id,
        null::bigint as edit_id,
        deleted_at as happened_at
    from {{ source('app', 'messages') }}
)

select
    events.event_id,
    events.event_type,
    channels.environment_id,
    messages.channel_id,
    events.message_id,
    messages.author_id,
    case
        when events.event_type != 'deleted' then length(coalesce(next_edit.prior_body, messages.body))
    end as text_length,
    events.happened_at,
    messages.updated_at as changed_at,
    events.edit_id
from events
inner join {{ source('app', 'messages') }} as messages on events.message_id = messages.id
inner join {{ source('app', 'channels') }} as channels on messages.channel_id = channels.id
-- An edit row holds the text from before the edit. So what an event produced is found in the
-- next edit, or else in the message itself, which has no text once it is deleted.
left join lateral (
    select edits.prior_body
    from {{ source('app', 'message_edits') }} as edits
    where
        edits.message_id = events.message_id
        and (events.edit_id is null or (edits.edited_at, edits.id) > (events.happened_at, events.edit_id))
    order by edits.edited_at, edits.id
    limit 1
) as next_edit on true
-- Inside the union, this would keep Postgres from joining that branch by its index.
where events.happened_at is not null
