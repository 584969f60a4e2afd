"""Live extracts: dbt models that are kept up to date by the changes of the tables that they follow."""
