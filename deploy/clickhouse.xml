<clickhouse>
    <timezone>UTC</timezone>
    <!-- There is no replica, so an insert must be on disk before the slot moves past it. -->
    <merge_tree>
        <fsync_after_insert>1</fsync_after_insert>
        <fsync_part_directory>1</fsync_part_directory>
    </merge_tree>
</clickhouse>
