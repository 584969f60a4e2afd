<clickhouse>
    <timezone>UTC</timezone>
    <!-- There is no replica, so an insert must be on disk before the slot moves past it. -->
    <merge_tree>
        <fsync_after_insert>1</fsync_after_insert>
        <fsync_part_directory>1</fsync_part_directory>
    </merge_tree>
    <!-- By default, most of the server's own log tables grow for ever. These keep a week. -->
    <query_log replace="replace">
        <partition_by>event_date</partition_by>
        <ttl>event_date + INTERVAL 7 DAY</ttl>
    </query_log>
    <part_log replace="replace">
        <partition_by>event_date</partition_by>
        <ttl>event_date + INTERVAL 7 DAY</ttl>
    </part_log>
    <error_log replace="replace">
        <partition_by>event_date</partition_by>
        <ttl>event_date + INTERVAL 7 DAY</ttl>
    </error_log>
    <crash_log replace="replace">
        <partition_by>event_date</partition_by>
        <ttl>event_date + INTERVAL 7 DAY</ttl>
    </crash_log>
    <backup_log replace="replace">
        <partition_by>event_date</partition_by>
        <ttl>event_date + INTERVAL 7 DAY</ttl>
    </backup_log>
    <!-- The others are off. A <ttl> beside the <engine> that opentelemetry_span_log has would stop the server. -->
    <asynchronous_insert_log remove="remove"/>
    <asynchronous_metric_log remove="remove"/>
    <background_schedule_pool_log remove="remove"/>
    <blob_storage_log remove="remove"/>
    <histogram_metric_log remove="remove"/>
    <latency_log remove="remove"/>
    <metric_log remove="remove"/>
    <opentelemetry_span_log remove="remove"/>
    <processors_profile_log remove="remove"/>
    <query_metric_log remove="remove"/>
    <query_thread_log remove="remove"/>
    <query_views_log remove="remove"/>
    <s3queue_log remove="remove"/>
    <text_log remove="remove"/>
    <trace_log remove="remove"/>
    <logger><level>information</level><size>100M</size><count>3</count></logger>
</clickhouse>
