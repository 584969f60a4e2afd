"""Where rows come from. Every kind of source yields the same Arrow batches of changes."""
