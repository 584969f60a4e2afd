"""Setting a workspace up and looking after it: init, plan, doctor, status and services."""
