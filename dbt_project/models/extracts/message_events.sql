-- Postgres SQL. The subqueries are lateral so that a filter on changed_at reaches the index on messages.
select
    events.event_id,
    events.event_type,
    channels.environment_id,
    messages.channel_id,
    messages.id as message_id,
    messages.author_id,
    events.text_length,
    events.happened_at,
    messages.updated_at as changed_at
from {{ source('app', 'messages') }} as messages
inner join {{ source('app', 'channels') }} as channels on messages.channel_id = channels.id
cross join lateral (
    -- An edit row holds the text from before the edit. So what an event produced is found in the
    -- next edit, or else in the message itself, which has no text once it is deleted.
    select
        happenings.event_id,
        happenings.event_type,
        happenings.happened_at,
        lead(happenings.prior_length, 1, length(messages.body))
            over (order by happenings.edit_id is not null, happenings.happened_at, happenings.edit_id)
            as text_length
    from (
        select
            'created-' || messages.id as event_id,
            'created' as event_type,
            messages.created_at as happened_at,
            null::bigint as edit_id,
            null::integer as prior_length
        union all
        select
            'edited-' || edits.id as event_id,
            'edited' as event_type,
            edits.edited_at as happened_at,
            edits.id as edit_id,
            length(edits.prior_body) as prior_length
        from {{ source('app', 'message_edits') }} as edits
        where edits.message_id = messages.id
    ) as happenings
    union all
    select
        'deleted-' || messages.id as event_id,
        'deleted' as event_type,
        messages.deleted_at as happened_at,
        null as text_length
    where messages.deleted_at is not null
) as events
