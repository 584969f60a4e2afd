<clickhouse>
    <profiles>
        <default>
            <!-- These two have a server's values, which clickhouse-local changes. -->
            <implicit_select>0</implicit_select>
            <allow_introspection_functions>0</allow_introspection_functions>
            <!-- A statement that comes with rows is one field of a form, and a wide table's needs more than 128 kB. -->
            <http_max_field_value_size>16777216</http_max_field_value_size>
            <log_queries_min_type>QUERY_FINISH</log_queries_min_type>
        </default>
        <starter><max_sessions_for_user>1</max_sessions_for_user></starter>
    </profiles>
    <users>
        <!-- clickhouse-local logs in as `default` with no password. It holds that login's only session from before
             the ports open until the process ends, so nobody else can use it. -->
        <default>
            <password></password>
            <profile>starter</profile>
            <grants>
                <query>GRANT SYSTEM LISTEN ON *.*</query>
                <query>GRANT CREATE DATABASE, DROP ON default.*</query>
            </grants>
        </default>
        <trueup>
            <password_sha256_hex>$password_hash</password_sha256_hex>
            <profile>default</profile>
            <access_management>1</access_management>
            <named_collection_control>1</named_collection_control>
        </trueup>
    </users>
</clickhouse>
