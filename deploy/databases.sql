-- Run once, when the volume is new. The demo's application has the database `postgres`.
CREATE DATABASE dagster;
CREATE DATABASE trueup_state;
