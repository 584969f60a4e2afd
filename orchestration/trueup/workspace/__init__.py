"""The workspace folder and its declaration, as frozen typed values."""
