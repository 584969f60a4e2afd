{#- Written by `trueup plan`, which overwrites any edit. -#}

{#- The rows of the days that a `by_day` model has to rebuild. `table` is a table in trueup.yaml. -#}
{% macro trueup_changed_days(table, time_column) -%}
    (toDate32({{ time_column }}) is not null /* changed days of {{ tojson(table) }} */)
{%- endmacro %}


{#- Leaves the database's name out, so that an extract's SQL serves every environment. -#}
{% macro source(source_name, table_name) %}
    {% set relation = builtins.source(source_name, table_name) %}
    {% do return(relation.include(database=false) if execute and target.type == 'postgres' else relation) %}
{% endmacro %}


{% macro trueup_text(value) -%}
    '{{ (value | string).replace('\\', '\\\\').replace("'", "\\'") }}'
{%- endmacro %}


{#- A query for the ledger's facts of one kind about one name. -#}
{% macro trueup_facts(kind, name) -%}
    select item, argMax(value, stamp) as latest, max(stamp) as latest_stamp
    from `{{ target.schema }}`._tu_ledger
    where kind = '{{ kind }}' and name = {{ trueup_text(name) }}
    group by item
    having latest != ''
{%- endmacro %}


{#- The first day of which the table's view still has every row. -#}
{% macro trueup_first_day(table) -%}
    (
        select greatest(
            (
                select max(toDate32OrDefault(JSONExtractString(latest, 'closed'), toDate32('0001-01-01')))
                from ({{ trueup_facts('table', table) }})
                having count() > 0
            ),
            (
                select if(days > 0, toDate32(now('UTC')) - days, toDate32('0001-01-01'))
                from (select JSONExtractInt(latest, 'retention_days') as days from ({{ trueup_facts('layout', table) }}))
            )
        )
    )
{%- endmacro %}


{#-
    A table with a `day` column, in which only the days that changed are computed again.
    The other days are carried over, those that have expired from the raw table too.
-#}
{% materialization by_day, adapter='clickhouse' %}
    {% set marker = ' is not null /[*] changed days of (".*?") [*]/' %}
    {% set tables = modules.re.findall(marker, sql) | map('string') | unique | list %}
    {% if not tables %}
        {% do exceptions.raise_compiler_error(
            "A by_day model needs: where {{ trueup_changed_days('table', 'time_column') }}"
        ) %}
    {% endif %}
    {% set existing = load_cached_relation(this) %}
    {% set target_relation = this.incorporate(type='table') %}
    {% set draft = make_intermediate_relation(target_relation) %}
    {% set version = local_md5(sql) %}
    {% set everything = existing is none or not existing.is_table or should_full_refresh() %}
    {{ run_hooks(pre_hooks) }}

    {#- The marks are read before the rows, so a change that lands in between is seen again next time. -#}
    {% set days, marks, first_days = [], [], [] %}
    {% set scope = namespace(everything=everything) %}
    {% for quoted in tables %}
        {% set table = fromjson(quoted) %}
        {% if not run_query(trueup_facts('layout', table)).rows %}
            {% do exceptions.raise_compiler_error(table ~ " is not a table that Trueup has migrated") %}
        {% endif %}
        {% set mine = "(" ~ trueup_facts('mart', this.schema ~ '.' ~ this.identifier) ~ ") where item = " ~ trueup_text(table) %}
        {% set built = run_query("select latest from " ~ mine).rows %}
        {% set built_version, built_mark = (built[0][0] if built else 'never 0').split(' ') %}
        {% set scope.everything = scope.everything or built_version != version %}
        {% set changed = run_query(
            "select concat('day ', item), concat('mark ', toString(latest_stamp)) from ("
            ~ trueup_facts('day', table) ~ ") where latest_stamp > " ~ built_mark ~ " order by latest_stamp"
        ).rows %}
        {% for row in changed if row[0] != 'day ' %}{% do days.append("'" ~ row[0][4:] ~ "'") %}{% endfor %}
        {% do marks.append((table, changed[-1][1][5:] if changed else built_mark)) %}
        {% do first_days.append(trueup_first_day(table)) %}
    {% endfor %}

    {% if scope.everything or days %}
        {% set chosen = ' is not null' if scope.everything else ' in (' ~ days | join(', ') ~ ')' %}
        {% do run_query('drop table if exists ' ~ draft) %}
        {% call statement('main') -%}
            create table {{ draft }} engine = MergeTree order by day settings allow_nullable_key = 1
            as select * from ({{ modules.re.sub(marker, chosen, sql) }}
            )
        {%- endcall %}
        {% if existing is not none and existing.is_table %}
            {% set before = adapter.get_columns_in_relation(existing) | map(attribute='name') | list %}
            {% set shared = [] %}
            {% for column in adapter.get_columns_in_relation(draft) if column.name in before %}
                {% do shared.append(adapter.quote(column.name)) %}
            {% endfor %}
            {#- The first day is read only now: one that expired during the build came out empty, and is kept. -#}
            {% do run_query(
                'insert into ' ~ draft ~ ' (' ~ shared | join(', ') ~ ') select ' ~ shared | join(', ')
                ~ ' from ' ~ existing ~ ' where day not in (select day from ' ~ draft ~ ') and not (toDate32(day)'
                ~ chosen ~ ' and day >= greatest(' ~ first_days | join(', ') ~ '))'
            ) %}
            {% do run_query('exchange tables ' ~ draft ~ ' and ' ~ target_relation) %}
            {% do run_query('drop table ' ~ draft) %}
        {% else %}
            {% if existing is not none %}{% do adapter.drop_relation(existing) %}{% endif %}
            {% do run_query('rename table ' ~ draft ~ ' to ' ~ target_relation) %}
        {% endif %}
    {% else %}
        {% call noop_statement('main', 'No day changed') %}{{ sql }}{% endcall %}
    {% endif %}

    {% for table, mark in marks %}
        {% do run_query(
            "insert into `" ~ target.schema ~ "`._tu_ledger (kind, name, item, value, stamp) select 'mart', "
            ~ trueup_text(this.schema ~ '.' ~ this.identifier) ~ ", " ~ trueup_text(table)
            ~ ", '" ~ version ~ " " ~ mark ~ "', toUnixTimestamp64Micro(now64(6))"
        ) %}
    {% endfor %}
    {% do apply_grants(target_relation, config.get('grants'), should_revoke=false) %}
    {% do persist_docs(target_relation, model) %}
    {{ run_hooks(post_hooks) }}
    {{ return({'relations': [target_relation]}) }}
{% endmaterialization %}
